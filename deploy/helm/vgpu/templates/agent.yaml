{{/* Whichever agent serves the node, this one or the host's, touches that file twice a second. */}}
{{- define "vgpu.agentProbes" -}}
{{- $probe := include "vgpu.findProbe" "${VGPU_STATE_DIR:-/run/vgpu} -maxdepth 3 -name agent.0 -mmin -2" }}
startupProbe:
  {{- $probe | nindent 2 }}
  periodSeconds: 1
  failureThreshold: 600
readinessProbe:
  {{- $probe | nindent 2 }}
  periodSeconds: 10
livenessProbe:
  {{- $probe | nindent 2 }}
  periodSeconds: 60
{{- end }}

{{- $agent := .Values.agent | default dict }}
{{- if dig "enabled" true $agent }}
{{- $command := list "vgpu" "agent" "--standby" }}
{{- if hasKey $agent "grace" }}
{{- $command = append $command (printf "--grace=%v" $agent.grace) }}
{{- end }}
{{- include "vgpu.daemonSet" (dict
  "root" .
  "component" "agent"
  "values" $agent
  "command" $command
  "capabilities" (list "chown" "dac_override" "fowner" "kill" "sys_ptrace")
  "probes" (include "vgpu.agentProbes" .)
) }}
{{- end }}
