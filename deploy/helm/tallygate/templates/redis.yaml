{{- if include "tallygate.ownRedis" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "tallygate.name" . }}-redis
  labels: {{- include "tallygate.labels" . | nindent 4 }}
spec:
  replicas: 1
  strategy: {type: Recreate}  # two at once would each allow a whole limit
  selector:
    matchLabels: {{- include "tallygate.redisSelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tallygate.redisSelector" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          args: [redis-server, --save, "", --protected-mode, "no"]
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
          securityContext: {{- include "tallygate.confined" . | nindent 12 }}
          resources: {{- toYaml .Values.redis.resources | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tallygate.name" . }}-redis
  labels: {{- include "tallygate.labels" . | nindent 4 }}
spec:
  selector: {{- include "tallygate.redisSelector" . | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tallygate.name" . }}-redis
  labels: {{- include "tallygate.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "tallygate.redisSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "tallygate.selector" . | nindent 14 }}
{{- end }}
