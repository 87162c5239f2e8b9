{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $driver := ternary "dra" "device-plugin" (eq $.Values.scheduler "dra") }}
{{- range $component := list $driver "agent" "vgpud" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "vgpu.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "vgpu.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- $policy := $.Values.networkPolicy }}
  {{- if eq $component $driver }}
  egress:
    - ports:
        {{- range $policy.apiServerPorts | default (list 443 6443) }}
        - {protocol: TCP, port: {{ . }}}
        {{- end }}
      {{- with $policy.apiServer }}
      to: {{- toYaml . | nindent 8 }}
      {{- end }}
  {{- else if and (eq $component "vgpud") $policy.metricsFrom }}
  ingress:
    - ports: [{protocol: TCP, port: {{ $.Values.vgpud.port }}}]
      from: {{- toYaml $policy.metricsFrom | nindent 8 }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
