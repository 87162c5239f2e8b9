{{- if ne .Values.scheduler "dra" }}
{{- $command := list "vgpu" "device-plugin" "--elastic=/etc/vgpu/elastic.yaml" "--probe-dir=/run/probes" }}
{{- if eq .Values.scheduler "stock" }}
{{- $command = append $command "--layouts=/etc/vgpu/layouts.yaml" }}
{{- else if .Values.hami.slicesPerGpu }}
{{- $command = append $command (printf "--slices-per-gpu=%d" (int .Values.hami.slicesPerGpu)) }}
{{- end }}
{{- include "vgpu.daemonSet" (dict
  "root" .
  "component" "device-plugin"
  "values" .Values.plugin
  "command" $command
  "capabilities" (list "dac_override" "fowner" "sys_ptrace")
  "probes" (include "vgpu.driverProbes" .)
  "isDriver" true
  "mounts" (list (dict "name" "device-plugins" "mountPath" "/var/lib/kubelet/device-plugins"))
  "volumes" (list (dict "name" "device-plugins" "hostPath" (dict "path" .Values.hostPaths.devicePlugins "type" "Directory")))
) }}
{{- end }}
