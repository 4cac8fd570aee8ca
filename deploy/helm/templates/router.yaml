{{- $part := list $ "router" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "baton.name" $part }}
  labels: {{- include "baton.labels" $part | nindent 4 }}
spec:
  {{- include "baton.workload" $part | nindent 2 }}
            - --host=0.0.0.0
            - --api-keys=/etc/baton/api.keys
            - --node=tcp://{{ .Release.Name }}-node:7101
            - --store=tcp://{{ .Release.Name }}-store:7001
          ports: [{name: router, containerPort: 8080}]
          readinessProbe: {httpGet: {path: /health, port: router}, periodSeconds: 2}
          livenessProbe: {tcpSocket: {port: router}}
          # Clients keep coming until every proxy has seen that the pod is going.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
