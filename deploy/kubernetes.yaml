# Replicas of creche. Set the image, and first:
#   kubectl create secret generic creche --from-literal=VLLM_API_KEY=... --from-literal=CRECHE_ADMIN_KEY=...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: creche
spec:
  replicas: 2
  selector:
    matchLabels: {app: creche}
  template:
    metadata:
      labels: {app: creche}
    spec:
      terminationGracePeriodSeconds: 80 # the pause below, then --shutdown-timeout, then 15 s to stop the workers
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: creche
          image: creche
          args:
            - serve
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --host=0.0.0.0
            - --port=8000
            - --shutdown-timeout=60
            - --log-format=json
          envFrom:
            - secretRef: {name: creche}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {cpu: 4, memory: 4Gi} # creche sizes its threads and its pool by these
          # /health answers while the model loads and while a worker is replaced, so it needs no start-up probe.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # A restart of under 6 s does not take the pod out of the service: requests wait for it.
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 4
          lifecycle:
            preStop: # a draining server refuses new requests, so first let the service forget this pod
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - {name: models, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: creche
spec:
  selector: {app: creche}
  ports:
    - {name: http, port: 8000, targetPort: http}
