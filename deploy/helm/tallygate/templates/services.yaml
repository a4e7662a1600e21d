apiVersion: v1
kind: Service
metadata:
  name: {{ include "tallygate.name" . }}
  labels: {{- include "tallygate.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "tallygate.selector" . | nindent 4 }}
  ports:
    - {name: api, port: {{ int .Values.service.port }}, targetPort: api}
---
# Names every pod, draining ones too, for a Prometheus that discovers by DNS. The admin port stays in the cluster.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tallygate.name" . }}-pods
  labels: {{- include "tallygate.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "tallygate.selector" . | nindent 4 }}
  ports:
    - {name: admin, port: 9464, targetPort: admin}
