{{- with .Values.model.cache }}
{{- if .size }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "baton.metadata" (dict "root" $ "suffix" "cache") | nindent 2 }}
spec:
  accessModes: [{{ .accessMode }}]
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .size }}}
{{- end }}
{{- end }}
