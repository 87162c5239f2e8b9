# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: only a slice that stays near its limit alerts
    interval: 1m
    input_series:
      # 1 GiB, of which 896 MiB can be allocated.
      - { series: 'vgpu_slice_memory_limit_bytes{slice="full",gpu="g"}', values: 1073741824x20 }
      - { series: 'vgpu_slice_memory_used_bytes{slice="full",gpu="g"}', values: 939524096x20 }
      # 24 GiB: full at first, then 90 % and four save areas.
      - { series: 'vgpu_slice_memory_limit_bytes{slice="spike",gpu="g"}', values: 25769803776x20 }
      - { series: 'vgpu_slice_memory_used_bytes{slice="spike",gpu="g"}', values: 25600000000x3 23990000000x16 }
    alert_rule_test:
      - { eval_time: 5m, alertname: VgpuSliceNearLimit }
      - eval_time: 15m
        alertname: VgpuSliceNearLimit
        exp_alerts:
          - exp_labels: { severity: warning, slice: full, gpu: g }
            exp_annotations: { summary: Slice full uses 100% of what it may allocate on g }

  - name: refusals alert, also before the first scrape, and then pass
    interval: 1m
    input_series:
      - { series: 'vgpu_slice_refusals_total{slice="calm",gpu="g"}', values: 0x40 }
      - { series: 'vgpu_slice_refusals_total{slice="old",gpu="g"}', values: 0x19 2x20 }
      - { series: 'vgpu_slice_refusals_total{slice="new",gpu="g"}', values: _x20 1x20 }
    alert_rule_test:
      - { eval_time: 15m, alertname: VgpuSliceRefused }
      - eval_time: 22m
        alertname: VgpuSliceRefused
        exp_alerts:
          - exp_labels: { severity: warning, slice: old, gpu: g }
            exp_annotations: { summary: Slice old was refused memory on g }
          - exp_labels: { severity: warning, slice: new, gpu: g }
            exp_annotations: { summary: Slice new was refused memory on g }
      - { eval_time: 38m, alertname: VgpuSliceRefused }

  - name: an escape alerts, and a desktop does not
    interval: 1m
    input_series:
      - { series: 'vgpu_gpu_memory_outside_bytes{gpu="desktop"}', values: 400000000x10 }
      - { series: 'vgpu_gpu_memory_outside_bytes{gpu="g"}', values: 8589934592x10 }
    alert_rule_test:
      - { eval_time: 2m, alertname: VgpuUseOutsideSlices }
      - eval_time: 6m
        alertname: VgpuUseOutsideSlices
        exp_alerts:
          - exp_labels: { severity: warning, gpu: g }
            exp_annotations: { summary: 8GiB of g is held outside any slice; vgpu ps shows by whom }

  - name: a container with no limit alerts, however little it holds
    interval: 1m
    input_series:
      - { series: 'vgpu_slice_memory_unenforced_bytes{namespace="team",pod="p",container="c",gpu="g"}', values: 4096x5 }
    alert_rule_test:
      - eval_time: 2m
        alertname: VgpuSliceUnenforced
        exp_alerts:
          - exp_labels: { severity: warning, namespace: team, pod: p, container: c, gpu: g }
            exp_annotations: { summary: Container c of team/p uses g with no limit }

  - name: unreadable slices and resets alert
    interval: 1m
    input_series:
      - { series: 'vgpu_unreadable_slices{reason="damaged"}', values: 2x15 }
      - { series: 'vgpu_unreadable_slices{reason="newer"}', values: 0x15 }
      - { series: 'vgpu_gpu_resets_total{gpu="g"}', values: 0x9 1x5 }
    alert_rule_test:
      - { eval_time: 5m, alertname: VgpuGpuReset }
      - eval_time: 12m
        alertname: VgpuGpuReset
        exp_alerts:
          - exp_labels: { severity: critical, gpu: g }
            exp_annotations: { summary: g was reset }
      - eval_time: 12m
        alertname: VgpuSlicesUnreadable
        exp_alerts:
          - exp_labels: { severity: warning, reason: damaged }
            exp_annotations: { summary: vgpud cannot read 2 of the slices (damaged) }
