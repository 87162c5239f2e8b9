{{- if ne .Values.scheduler "dra" }}
{{- $name := printf "%s-device-plugin" (include "vgpu.name" .) }}
{{- $labels := include "vgpu.labels" (list . "device-plugin") }}
{{- $annotates := eq .Values.scheduler "hami" -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "vgpu.metadata" (list . "device-plugin") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get{{ if $annotates }}, patch{{ end }}]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch{{ if $annotates }}, patch{{ end }}]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
