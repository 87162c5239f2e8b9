{{/*
`helm upgrade --reuse-values` leaves out the defaults of values that the installed chart did not have.
So every template must also work where such a value is absent.
*/}}

{{- define "vgpu.appName" -}}
{{ .Values.nameOverride | default "vgpu" | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* The start of every object's name. It leaves room for "-device-plugin". */}}
{{- define "vgpu.name" -}}
{{- $app := include "vgpu.appName" . }}
{{- $usual := ternary .Release.Name (printf "%s-%s" .Release.Name $app) (contains $app .Release.Name) }}
{{- .Values.fullnameOverride | default $usual | trunc 49 | trimSuffix "-" }}
{{- end }}

{{/* Takes (list $ COMPONENT). Kubernetes refuses any change to a DaemonSet's selector. */}}
{{- define "vgpu.selector" -}}
app.kubernetes.io/name: {{ include "vgpu.appName" (first .) | quote }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "vgpu.labels" -}}
{{- $root := first . }}
{{- $own := dict "app.kubernetes.io/managed-by" $root.Release.Service "app.kubernetes.io/version" $root.Chart.AppVersion }}
{{- $_ := set $own "helm.sh/chart" (printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_") }}
{{- merge (include "vgpu.selector" . | fromYaml) $own ($root.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{/* Takes (list $ COMPONENT). The metadata of an object in the release's namespace. */}}
{{- define "vgpu.metadata" -}}
name: {{ include "vgpu.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "vgpu.labels" . | nindent 2 }}
{{- end }}

{{/* Takes a value that may be a number or a boolean. toString would make 20261230 into 2.026123e+07. */}}
{{- define "vgpu.text" -}}
{{ ternary (toJson .) (toString .) (kindIs "float64" .) }}
{{- end }}

{{- define "vgpu.image" -}}
{{- with .Values.image }}
{{- if .digest }}{{ .repository }}{{ with .tag }}:{{ include "vgpu.text" . }}{{ end }}@{{ .digest }}
{{- else }}{{ .repository }}:{{ .tag | default $.Chart.AppVersion | include "vgpu.text" }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a map whose values `--set` may have made numbers or booleans. Labels and annotations are text. */}}
{{- define "vgpu.texts" -}}
{{- $texts := dict }}
{{- range $key, $value := . }}{{ $_ := set $texts $key (include "vgpu.text" $value) }}{{ end }}
{{- toYaml $texts }}
{{- end }}

{{/* Takes the words after `find`. The probe passes if it finds a file. */}}
{{- define "vgpu.findProbe" -}}
exec:
  command: [sh, -c, {{ printf "test -n \"$(find %s)\"" . | quote }}]
timeoutSeconds: 10
{{- end }}

{{/* For a driver that is given --probe-dir=/run/probes. One turn of its loop may wait for the API server. */}}
{{- define "vgpu.driverProbes" -}}
startupProbe:
  {{- include "vgpu.findProbe" "/run/probes -name ready" | nindent 2 }}
  periodSeconds: 1
  failureThreshold: 600
readinessProbe:
  {{- include "vgpu.findProbe" "/run/probes -name ready" | nindent 2 }}
  periodSeconds: 10
livenessProbe:
  {{- include "vgpu.findProbe" "/run/probes -name alive -mmin -5" | nindent 2 }}
  periodSeconds: 60
{{- end }}

{{/*
A DaemonSet. Takes a dict:
  root          $
  component     its name
  values        its block of values: resources, podAnnotations, podLabels, and changes to the probes
  command       a list
  capabilities  those that the command keeps, in lower case
  probes        YAML text with startupProbe, readinessProbe and livenessProbe
  isDriver      it has the service account NAME-COMPONENT and the folder /run/probes
  isReader      it only reads the state
  mounts, volumes, ports   optional lists
*/}}
{{- define "vgpu.daemonSet" -}}
{{- $top := .root.Values }}
{{- $own := .values | default dict }}
{{- $which := list .root .component }}
{{- $strategy := deepCopy ($top.updateStrategy | default (dict "type" "RollingUpdate")) }}
{{- if eq (toString $strategy.type) "OnDelete" }}
{{- $strategy = omit $strategy "rollingUpdate" }}
{{- else if not (has (dig "rollingUpdate" "maxSurge" 0 $strategy | toString) (list "0" "0%")) }}
{{- fail "updateStrategy.rollingUpdate.maxSurge must be 0: two drivers on a node would take each other's socket (raise maxUnavailable instead)" }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "vgpu.metadata" $which | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "vgpu.selector" $which | nindent 6 }}
  updateStrategy: {{- toYaml $strategy | nindent 4 }}
  template:
    metadata:
      {{- $labels := merge (include "vgpu.labels" $which | fromYaml) (dict "hami.io/webhook" "ignore") }}
      labels:
        {{- include "vgpu.texts" (mergeOverwrite (dict) ($top.podLabels | default dict) ($own.podLabels | default dict) $labels) | nindent 8 }}
      {{- $annotations := dict }}
      {{- if .isDriver }}
      {{- $_ := set $annotations "checksum/settings" (include (print .root.Template.BasePath "/settings.yaml") .root | sha256sum) }}
      {{- end }}
      {{- with mergeOverwrite (dict) ($top.podAnnotations | default dict) ($own.podAnnotations | default dict) $annotations }}
      annotations: {{- include "vgpu.texts" . | nindent 8 }}
      {{- end }}
    spec:
      {{- if .isDriver }}
      serviceAccountName: {{ include "vgpu.name" .root }}-{{ .component }}
      {{- else }}
      automountServiceAccountToken: false
      {{- end }}
      # The GPU's driver lists processes by the node's PIDs.
      hostPID: true
      priorityClassName: {{ $top.priorityClassName | quote }}
      nodeSelector: {{- include "vgpu.texts" $top.nodeSelector | nindent 8 }}
      {{- pick $top "imagePullSecrets" "tolerations" "affinity" | toYaml | nindent 6 }}
      containers:
        - name: {{ .component }}
          image: {{ include "vgpu.image" .root | quote }}
          imagePullPolicy: {{ $top.image.pullPolicy }}
          securityContext:
            # The driver hides a GPU's topology from a container that may not open its render node.
            privileged: true
            readOnlyRootFilesystem: true
          command:
            # A privileged container ignores `capabilities`, so the command drops them itself.
            - /usr/bin/setpriv
            - --no-new-privs
            - --inh-caps=-all
            - --bounding-set=-all{{ range .capabilities }},+{{ . }}{{ end }}
            {{- toYaml .command | nindent 12 }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: VGPU_ADMIN_FILE, value: /etc/vgpu/admin.toml}
            {{- with $top.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .ports }}
          ports: {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- range $kind, $probe := fromYaml .probes }}
          {{- $changes := get $own $kind | default dict }}
          {{- if dig "enabled" true $changes }}
          {{ $kind }}: {{- mergeOverwrite $probe (omit $changes "enabled") | toYaml | nindent 12 }}
          {{- end }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- $own.resources | default dict | toYaml | nindent 12 }}
          volumeMounts:
            - {name: registry, mountPath: /run/vgpu, readOnly: {{ not (not .isReader) }}}
            - {name: store, mountPath: /var/lib/vgpu, readOnly: {{ not (not .isReader) }}}
            - {name: render-nodes, mountPath: /dev/dri}
            - {name: settings, mountPath: /etc/vgpu, readOnly: true}
            {{- if .isDriver }}
            - {name: probes, mountPath: /run/probes}
            {{- end }}
            {{- with concat (.mounts | default list) ($top.extraVolumeMounts | default list) }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        # The state has the same paths as on the node, because the driver hands them to the kubelet.
        - name: registry
          hostPath: {path: /run/vgpu, type: DirectoryOrCreate}
        - name: store
          hostPath: {path: /var/lib/vgpu, type: DirectoryOrCreate}
        - name: render-nodes
          hostPath: {path: {{ $top.hostPaths.renderNodes | quote }}, type: DirectoryOrCreate}
        - name: settings
          configMap: {name: {{ include "vgpu.name" .root }}}
        {{- if .isDriver }}
        - name: probes
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        {{- end }}
        {{- with concat (.volumes | default list) ($top.extraVolumes | default list) }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
