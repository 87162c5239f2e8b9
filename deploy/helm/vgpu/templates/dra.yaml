{{- if eq .Values.scheduler "dra" }}
{{- $kubelet := .Values.hostPaths.kubelet | default "/var/lib/kubelet" | clean }}
{{- $own := printf "%s/plugins/gpu.amd.com" $kubelet }}
{{- $registry := printf "%s/plugins_registry" $kubelet }}
{{- /* The kubelet's folders keep their paths, because the driver tells the kubelet where its socket is. */}}
{{- include "vgpu.daemonSet" (dict
  "root" .
  "component" "dra"
  "values" .Values.dra
  "command" (list
    "vgpu" "dra" "--elastic=/etc/vgpu/elastic.yaml" "--probe-dir=/run/probes" "--cdi-dir=/run/cdi"
    (printf "--kubelet-dir=%s" $kubelet))
  "capabilities" (list "chown" "dac_override" "fowner" "sys_ptrace")
  "probes" (include "vgpu.driverProbes" .)
  "isDriver" true
  "mounts" (list
    (dict "name" "plugin" "mountPath" $own)
    (dict "name" "registration" "mountPath" $registry)
    (dict "name" "cdi" "mountPath" "/run/cdi"))
  "volumes" (list
    (dict "name" "plugin" "hostPath" (dict "path" $own "type" "DirectoryOrCreate"))
    (dict "name" "registration" "hostPath" (dict "path" $registry "type" "Directory"))
    (dict "name" "cdi" "hostPath" (dict "path" (.Values.hostPaths.cdi | default "/var/run/cdi") "type" "DirectoryOrCreate")))
) }}
{{- if dig "deviceClass" true (.Values.dra | default dict) }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.amd.com
  labels: {{- include "vgpu.labels" (list . "dra") | nindent 4 }}
spec:
  selectors:
    - cel: {expression: 'device.driver == "gpu.amd.com"'}
{{- end }}
{{- end }}
