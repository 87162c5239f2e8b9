apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "vgpu.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "vgpu.labels" (list . "device-plugin") | nindent 4 }}
data:
  admin.toml: {{ .Values.adminFile | toJson }}
  {{- if eq .Values.scheduler "stock" }}
  layouts.yaml: | {{- toYaml .Values.stock | nindent 4 }}
  {{- end }}
