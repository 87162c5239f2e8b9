groups:
  - name: vgpu
    rules:
      # A program can use its limit less the runtime's reserve: an eighth, at most 128 MiB. One that sizes itself to the
      # card, such as vLLM, takes about 90 %, and its queues' save areas up to 3 % more. One that has a loan, or can ask
      # for one, is not full at its limit.
      - alert: VgpuSliceNearLimit
        expr: >-
          vgpu_slice_memory_used_bytes
          / (vgpu_slice_memory_limit_bytes - clamp_max(vgpu_slice_memory_limit_bytes / 8, 128 * 1024 ^ 2)) > 0.97
          unless vgpu_slice_memory_borrowed_bytes > 0
          unless (vgpu_slice_memory_max_bytes > vgpu_slice_memory_limit_bytes and ignoring (gpu) vgpu_slice_has_agent == 1)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Slice {{ $labels.slice }} uses {{ $value | humanizePercentage }} of what it may allocate on {{ $labels.gpu }}"

      - alert: VgpuSliceNearCeiling
        expr: >-
          vgpu_slice_memory_used_bytes
          / (vgpu_slice_memory_max_bytes - clamp_max(vgpu_slice_memory_max_bytes / 8, 128 * 1024 ^ 2)) > 0.97
          and vgpu_slice_memory_borrowed_bytes > 0
        for: 10m
        labels:
          severity: info
        annotations:
          summary: "Slice {{ $labels.slice }} has borrowed nearly all that it may on {{ $labels.gpu }}"

      # The second half catches a slice that was refused before its first scrape.
      - alert: VgpuSliceRefused
        expr: >-
          increase(vgpu_slice_refusals_total[10m]) > 0
          or (vgpu_slice_refusals_total > 0 unless vgpu_slice_refusals_total offset 10m)
        labels:
          severity: warning
        annotations:
          summary: "Slice {{ $labels.slice }} was refused memory on {{ $labels.gpu }}"

      # The driver and a desktop hold some memory too.
      - alert: VgpuUseOutsideSlices
        expr: vgpu_gpu_memory_outside_bytes > 1024 ^ 3
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanize1024 }}B of {{ $labels.gpu }} is held outside any slice; vgpu ps shows by whom"

      # An image that cannot load the shim, such as a musl or static one, has no limit.
      - alert: VgpuSliceUnenforced
        expr: vgpu_slice_memory_unenforced_bytes > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "Container {{ $labels.container }} of {{ $labels.namespace }}/{{ $labels.pod }} uses {{ $labels.gpu }} with no limit"

      # While this fires, the two alerts above may be blind.
      - alert: VgpuSlicesUnreadable
        expr: vgpu_unreadable_slices > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "vgpud cannot read {{ $value }} of the slices ({{ $labels.reason }})"

      - alert: VgpuAgentMissing
        expr: count without (slice, namespace, pod, container) (vgpu_slice_has_agent == 0)
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "No agent serves {{ $value }} of the elastic slices, so nothing is lent and best-effort work waits"

      - alert: VgpuLoanRecalled
        expr: increase(vgpu_recalls_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "A job was ended to get borrowed memory back; vgpu ps --history says which"

      - alert: VgpuGpuReset
        expr: increase(vgpu_gpu_resets_total[15m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.gpu }} was reset"
