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

  - name: a slice is not full at its guarantee while it has a loan or can get one
    interval: 1m
    input_series:
      # Each has a guarantee of 1 GiB and a ceiling of 4 GiB.
      - { series: 'vgpu_slice_memory_limit_bytes{slice="loan",gpu="g"}', values: 1073741824x20 }
      - { series: 'vgpu_slice_memory_max_bytes{slice="loan",gpu="g"}', values: 4294967296x20 }
      - { series: 'vgpu_slice_memory_borrowed_bytes{slice="loan",gpu="g"}', values: 1073741824x20 }
      - { series: 'vgpu_slice_memory_used_bytes{slice="loan",gpu="g"}', values: 2013265920x20 }
      - { series: 'vgpu_slice_memory_limit_bytes{slice="top",gpu="g"}', values: 1073741824x20 }
      - { series: 'vgpu_slice_memory_max_bytes{slice="top",gpu="g"}', values: 4294967296x20 }
      - { series: 'vgpu_slice_memory_borrowed_bytes{slice="top",gpu="g"}', values: 3221225472x20 }
      - { series: 'vgpu_slice_memory_used_bytes{slice="top",gpu="g"}', values: 4160749568x20 }
      - { series: 'vgpu_slice_memory_limit_bytes{slice="served",gpu="g"}', values: 1073741824x20 }
      - { series: 'vgpu_slice_memory_max_bytes{slice="served",gpu="g"}', values: 4294967296x20 }
      - { series: 'vgpu_slice_memory_used_bytes{slice="served",gpu="g"}', values: 939524096x20 }
      - { series: 'vgpu_slice_has_agent{slice="served"}', values: 1x20 }
      - { series: 'vgpu_slice_memory_limit_bytes{slice="stuck",gpu="g"}', values: 1073741824x20 }
      - { series: 'vgpu_slice_memory_max_bytes{slice="stuck",gpu="g"}', values: 4294967296x20 }
      - { series: 'vgpu_slice_memory_used_bytes{slice="stuck",gpu="g"}', values: 939524096x20 }
      - { series: 'vgpu_slice_has_agent{slice="stuck"}', values: 0x20 }
    alert_rule_test:
      - eval_time: 15m
        alertname: VgpuSliceNearLimit
        exp_alerts:
          - exp_labels: { severity: warning, slice: stuck, gpu: g }
            exp_annotations: { summary: Slice stuck uses 100% of what it may allocate on g }
      - eval_time: 15m
        alertname: VgpuSliceNearCeiling
        exp_alerts:
          - exp_labels: { severity: info, slice: top, gpu: g }
            exp_annotations: { summary: Slice top has borrowed nearly all that it may on g }

  - name: a missing agent alerts once for each machine, and a restart does not
    interval: 1m
    input_series:
      - { series: 'vgpu_slice_has_agent{instance="n1",slice="a",pod="a"}', values: 1 0 1x3 0x5 }
      - { series: 'vgpu_slice_has_agent{instance="n1",slice="b",pod="b"}', values: 1 0 1x3 0x5 }
    alert_rule_test:
      - { eval_time: 1m, alertname: VgpuAgentMissing }
      - eval_time: 9m
        alertname: VgpuAgentMissing
        exp_alerts:
          - exp_labels: { severity: warning, instance: n1 }
            exp_annotations:
              summary: No agent serves 2 of the elastic slices, so nothing is lent and best-effort work waits

  - name: a recall alerts and then passes, and a reboot does not alert
    interval: 1m
    input_series:
      - { series: 'vgpu_recalls_total{instance="n1"}', values: 0x14 1x14 0x10 }
    alert_rule_test:
      - { eval_time: 14m, alertname: VgpuLoanRecalled }
      - eval_time: 16m
        alertname: VgpuLoanRecalled
        exp_alerts:
          - exp_labels: { severity: warning, instance: n1 }
            exp_annotations: { summary: A job was ended to get borrowed memory back; vgpu ps --history says which }
      - { eval_time: 28m, alertname: VgpuLoanRecalled }
      - { eval_time: 32m, alertname: VgpuLoanRecalled }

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
