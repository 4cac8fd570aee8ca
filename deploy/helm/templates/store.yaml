{{- $part := list $ "store" -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "baton.name" $part }}
  labels: {{- include "baton.labels" $part | nindent 4 }}
spec:
  {{- include "baton.stateful" $part | nindent 2 }}
  {{- include "baton.workload" $part | nindent 2 }}
            - --listen=tcp://0.0.0.0:7001
            - --dir=/data/store
            - --capacity={{ .Values.store.capacity }}
          ports: [{name: store, containerPort: 7001}]
          readinessProbe: {tcpSocket: {port: store}, periodSeconds: 2}
