{{- if ne .Values.scheduler "dra" }}
{{- $command := list "vgpu" "device-plugin" "--elastic=/etc/vgpu/elastic.yaml" "--probe-dir=/run/probes" }}
{{- $mounts := list (dict "name" "device-plugins" "mountPath" "/var/lib/kubelet/device-plugins") }}
{{- $volumes := list (dict "name" "device-plugins" "hostPath" (dict "path" .Values.hostPaths.devicePlugins "type" "Directory")) }}
{{- if eq .Values.scheduler "stock" }}
{{- $command = append $command "--layouts=/etc/vgpu/layouts.yaml" }}
{{- else }}
{{- with .Values.hami.slicesPerGpu }}
{{- $command = append $command (printf "--slices-per-gpu=%d" (int .)) }}
{{- end }}
{{- $path := printf "%s/pod-resources" (.Values.hostPaths.kubelet | default "/var/lib/kubelet" | clean) }}
{{- $mounts = append $mounts (dict "name" "pod-resources" "mountPath" "/var/lib/kubelet/pod-resources" "readOnly" true) }}
{{- $volumes = append $volumes (dict "name" "pod-resources" "hostPath" (dict "path" $path "type" "DirectoryOrCreate")) }}
{{- end }}
{{- include "vgpu.daemonSet" (dict
  "root" .
  "component" "device-plugin"
  "values" .Values.plugin
  "command" $command
  "capabilities" (list "chown" "dac_override" "fowner" "sys_ptrace")
  "probes" (include "vgpu.driverProbes" .)
  "isDriver" true
  "mounts" $mounts
  "volumes" $volumes
) }}
{{- end }}
