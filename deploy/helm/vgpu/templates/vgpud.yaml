{{- if .Values.vgpud.enabled }}
{{- $name := printf "%s-vgpud" (include "vgpu.name" .) }}
{{- $labels := include "vgpu.labels" (list . "vgpud") -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $labels | nindent 8 }}
        hami.io/webhook: ignore
    spec:
      automountServiceAccountToken: false
      # To name the processes that use a GPU.
      hostPID: true
      {{- include "vgpu.podSettings" . | nindent 6 }}
      containers:
        - name: vgpud
          command:
            - vgpud
            - --listen=:{{ .Values.vgpud.port }}
            {{- if eq .Values.scheduler "hami" }}
            - --hami-scheduler
            {{- end }}
          {{- include "vgpu.containerSettings" . | nindent 10 }}
          ports:
            - {name: metrics, containerPort: {{ .Values.vgpud.port }}}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml .Values.vgpud.resources | nindent 12 }}
          volumeMounts: {{- include "vgpu.volumeMounts" (list . true) | nindent 12 }}
      volumes: {{- include "vgpu.volumes" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .Values.vgpud.port }}, targetPort: metrics}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- merge (fromYaml $labels) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      # Else namespace, pod and container would be vgpud's own.
      honorLabels: true
{{- end }}
{{- end }}
