{{/* /healthz fails while the GPUs cannot be read, which no restart would mend. */}}
{{- define "vgpu.vgpudProbes" -}}
startupProbe:
  tcpSocket: {port: metrics}
  periodSeconds: 1
  failureThreshold: 600
readinessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 5
livenessProbe:
  tcpSocket: {port: metrics}
  periodSeconds: 30
  timeoutSeconds: 5
{{- end }}

{{- if .Values.vgpud.enabled }}
{{- $which := list . "vgpud" }}
{{- $command := list "vgpud" (printf "--listen=:%d" (int .Values.vgpud.port)) }}
{{- if eq .Values.scheduler "hami" }}
{{- $command = append $command "--hami-scheduler" }}
{{- end }}
{{- include "vgpu.daemonSet" (dict
  "root" .
  "component" "vgpud"
  "values" .Values.vgpud
  "command" $command
  "capabilities" (list "dac_read_search" "sys_ptrace")
  "probes" (include "vgpu.vgpudProbes" .)
  "isReader" true
  "ports" (list (dict "name" "metrics" "containerPort" (int .Values.vgpud.port)))
) }}
---
apiVersion: v1
kind: Service
metadata: {{- include "vgpu.metadata" $which | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "vgpu.selector" $which | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .Values.vgpud.port }}, targetPort: metrics}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- $labels := dict "labels" (.Values.serviceMonitor.labels | default dict) }}
  {{- merge (include "vgpu.metadata" $which | fromYaml) $labels | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "vgpu.selector" $which | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      # Else namespace, pod and container would be vgpud's own.
      honorLabels: true
{{- end }}
{{- end }}
