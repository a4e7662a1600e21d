# Pods reload this when it changes, so it has no checksum on them.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "tallygate.name" . }}
  labels: {{- include "tallygate.labels" . | nindent 4 }}
data:
  config.yaml: |
    {{- include "tallygate.config" . | nindent 4 }}
{{- if .Values.secrets }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "tallygate.name" . }}-env
  labels: {{- include "tallygate.labels" . | nindent 4 }}
data:
  {{- range $name, $value := .Values.secrets }}
  {{ $name }}: {{ $value | b64enc | quote }}
  {{- end }}
{{- end }}
