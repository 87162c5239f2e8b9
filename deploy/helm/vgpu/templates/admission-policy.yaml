{{- $isServed := .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy" }}
{{- if and (eq .Values.scheduler "hami") (dig "admissionPolicy" true .Values.hami) $isServed }}
{{- $name := printf "%s-device-plugin" (include "vgpu.name" .) }}
{{- $labels := include "vgpu.labels" (list . "device-plugin") -}}
# RBAC cannot tie a right to a node. Without this, the token of any node could change every pod's image.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, pods]}
  matchConditions:
    - name: by-the-plugin
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}"
  variables:
    - name: node
      expression: 'request.resource.resource == "nodes" ? dyn(object).metadata.name : dyn(object).spec.?nodeName.orValue("")'
  validations:
    - expression: variables.node in request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
      message: vgpu's plugin may change only its own node and the pods on it
    - expression: object.spec == oldObject.spec && object.metadata.?labels == oldObject.metadata.?labels
      message: vgpu's plugin may change no spec and no label
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
