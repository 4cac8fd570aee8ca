{{- range $name, $port := dict "router" 8080 "node" 7101 "store" 7001 }}
{{- $part := list $ $name }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "baton.name" $part }}
  labels: {{- include "baton.labels" $part | nindent 4 }}
spec:
  {{- if eq $name "router" }}
  type: {{ $.Values.router.serviceType }}
  {{- else }}
  clusterIP: None # Baton follows the addresses behind the name
  {{- end }}
  selector: {{- include "baton.labels" $part | nindent 4 }}
  ports: [{name: {{ $name }}, port: {{ $port }}}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "baton.name" $part }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "baton.labels" $part | nindent 6 }}
{{- if and $.Values.networkPolicy (ne $name "router") }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "baton.name" $part }}
spec:
  podSelector:
    matchLabels: {{- include "baton.labels" $part | nindent 6 }}
  ingress:
    - ports: [{port: {{ $port }}}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: baton
              app.kubernetes.io/instance: {{ $.Release.Name | quote }}
{{- end }}
{{- end }}
