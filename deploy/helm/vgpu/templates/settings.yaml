{{- define "vgpu.resourceName" -}}
{{ if not (contains "/" .) }}amd.com/{{ end }}{{ trim . }}
{{- end }}

{{- if eq .Values.scheduler "stock" }}
{{- $names := keys .Values.stock.resources | sortAlpha }}
{{- $known := list }}
{{- range $names }}
{{- $known = append $known (include "vgpu.resourceName" .) }}
{{- end }}
{{- range $index, $layout := .Values.stock.layouts }}
{{- range $name, $_ := $layout.slices }}
{{- if not (has (include "vgpu.resourceName" $name) $known) }}
{{- fail (printf "stock.layouts[%d] names %q, which is not in stock.resources (add it, or choose from %s)" $index $name (join ", " $names)) }}
{{- end }}
{{- end }}
{{- end }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "vgpu.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vgpu.labels" (list . "device-plugin") | nindent 4 }}
data:
  admin.toml: {{ .Values.adminFile | toJson }}
  elastic.yaml: | {{- .Values.elastic | default dict | toYaml | nindent 4 }}
  {{- if eq .Values.scheduler "stock" }}
  layouts.yaml: | {{- toYaml .Values.stock | nindent 4 }}
  {{- end }}
