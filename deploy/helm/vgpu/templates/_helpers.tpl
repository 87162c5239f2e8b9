{{- define "vgpu.name" -}}
{{ ternary .Release.Name (printf "%s-vgpu" .Release.Name) (contains "vgpu" .Release.Name) | trunc 49 | trimSuffix "-" }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "vgpu.labels" -}}
app.kubernetes.io/name: vgpu
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "vgpu.podSettings" -}}
priorityClassName: {{ .Values.priorityClassName | quote }}
{{ pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "affinity" | toYaml }}
{{- end }}

{{- define "vgpu.containerSettings" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  # The driver hides a GPU's topology from a container that may not open its render node.
  privileged: true
  readOnlyRootFilesystem: true
env:
  - name: NODE_NAME
    valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
  - {name: VGPU_ADMIN_FILE, value: /etc/vgpu/admin.toml}
  {{- with .Values.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* The state has the same paths as on the node, because the plugin hands them to the kubelet. */}}
{{- define "vgpu.volumes" -}}
- name: registry
  hostPath: {path: /run/vgpu, type: DirectoryOrCreate}
- name: store
  hostPath: {path: /var/lib/vgpu, type: DirectoryOrCreate}
- name: render-nodes
  hostPath: {path: {{ .Values.hostPaths.renderNodes | quote }}, type: DirectoryOrCreate}
- name: settings
  configMap: {name: {{ include "vgpu.name" . }}}
{{- with .Values.extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Takes (list $ STATE_IS_READ_ONLY). */}}
{{- define "vgpu.volumeMounts" -}}
- {name: registry, mountPath: /run/vgpu, readOnly: {{ last . }}}
- {name: store, mountPath: /var/lib/vgpu, readOnly: {{ last . }}}
- {name: render-nodes, mountPath: /dev/dri}
- {name: settings, mountPath: /etc/vgpu, readOnly: true}
{{- with (first .).Values.extraVolumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}
