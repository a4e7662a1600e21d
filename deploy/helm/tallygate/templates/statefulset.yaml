apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "tallygate.name" . }}
  labels: {{- include "tallygate.labels" . | nindent 4 }}
spec:
  serviceName: {{ include "tallygate.name" . }}-pods
  replicas: {{ int .Values.replicas }}
  podManagementPolicy: Parallel  # for scaling; an upgrade still replaces one pod at a time
  selector:
    matchLabels: {{- include "tallygate.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tallygate.selector" . | nindent 8 }}
      annotations:
        checksum/secrets: {{ toJson .Values.secrets | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      # The last 30 seconds are for settling what the drain cut off, and flushing the ledger.
      terminationGracePeriodSeconds: {{ add .Values.preStopSeconds .Values.drainSeconds 30 }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "tallygate.selector" . | nindent 14 }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: tallygate
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve, --config, /etc/tallygate/config.yaml]
          {{- if or .Values.secrets .Values.existingSecret }}
          envFrom:
            {{- if .Values.secrets }}
            - secretRef: {name: {{ include "tallygate.name" . }}-env}
            {{- end }}
            {{- with .Values.existingSecret }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          {{- end }}
          ports:
            - {name: api, containerPort: 8080}
            - {name: admin, containerPort: 9464}
          startupProbe:  # passes once the admin port is open; readiness waits for the tokenizers
            httpGet: {path: /healthz, port: admin{{ if .Values.config.admin_tls }}, scheme: HTTPS{{ end }} }
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: admin{{ if .Values.config.admin_tls }}, scheme: HTTPS{{ end }} }
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: admin{{ if .Values.config.admin_tls }}, scheme: HTTPS{{ end }} }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ int .Values.preStopSeconds | quote }}]
          securityContext: {{- include "tallygate.confined" . | nindent 12 }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/tallygate, readOnly: true}
            - {name: ledger, mountPath: /var/lib/tallygate}
            - {name: tmp, mountPath: /tmp}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: config
          configMap: {name: {{ include "tallygate.name" . }}}
        - name: tmp
          emptyDir: {}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
  volumeClaimTemplates:
    - metadata:
        name: ledger
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.ledger.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.ledger.size }}
{{- if gt (int .Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "tallygate.name" . }}
  labels: {{- include "tallygate.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "tallygate.selector" . | nindent 6 }}
{{- end }}
