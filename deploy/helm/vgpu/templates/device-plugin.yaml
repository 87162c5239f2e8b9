{{- $name := printf "%s-device-plugin" (include "vgpu.name" .) }}
{{- $labels := include "vgpu.labels" (list . "device-plugin") -}}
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
      annotations:
        checksum/settings: {{ include (print .Template.BasePath "/settings.yaml") . | sha256sum }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "vgpu.podSettings" . | nindent 6 }}
      containers:
        - name: device-plugin
          command:
            - vgpu
            - device-plugin
            {{- if eq .Values.scheduler "stock" }}
            - --layouts=/etc/vgpu/layouts.yaml
            {{- else if .Values.hami.slicesPerGpu }}
            - --slices-per-gpu={{ .Values.hami.slicesPerGpu }}
            {{- end }}
          {{- include "vgpu.containerSettings" . | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml .Values.plugin.resources | nindent 12 }}
          volumeMounts:
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            {{- include "vgpu.volumeMounts" (list . false) | nindent 12 }}
      volumes:
        - name: device-plugins
          hostPath: {path: {{ .Values.hostPaths.devicePlugins | quote }}, type: Directory}
        {{- include "vgpu.volumes" . | nindent 8 }}
