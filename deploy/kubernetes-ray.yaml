# One model on eight GPUs in two pods. It needs the secret that kubernetes.yaml names, and a claim `models`
# that many pods can read, with a checkpoint in its folder `model`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: creche-head
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {group: creche-ray, role: head}
  template:
    metadata:
      labels: {group: creche-ray, role: head}
    spec:
      terminationGracePeriodSeconds: 90
      containers:
        - name: creche
          image: creche
          command: # Ray's head, and then creche with the arguments below
            - sh
            - -c
            - ray start --head --port=6379 --num-cpus=0 --disable-usage-stats --include-dashboard=false && exec creche "$@"
            - sh
          args:
            - serve
            - /models/model
            - --host=0.0.0.0
            - --port=8000
            - --shutdown-timeout=60
            - --log-format=json
            - --device=cuda
            - --tensor-parallel-size=8
            - --distributed-executor-backend=ray
            - --placement-timeout=600
          env:
            - {name: RAY_ADDRESS, value: auto}
          envFrom:
            - secretRef: {name: creche}
          ports:
            - {name: http, containerPort: 8000}
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 4
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: models}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: creche-nodes
spec:
  replicas: 2
  selector:
    matchLabels: {group: creche-ray, role: node}
  template:
    metadata:
      labels: {group: creche-ray, role: node}
    spec:
      containers:
        - name: ray
          image: creche
          command: [ray, start, --block, "--address=creche-head:6379"]
          resources:
            limits: {nvidia.com/gpu: 4}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: models}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: creche-head
spec:
  clusterIP: None
  publishNotReadyAddresses: true # the server is not ready until the nodes have joined
  selector: {group: creche-ray, role: head}
---
apiVersion: v1
kind: Service
metadata:
  name: creche
spec:
  selector: {group: creche-ray, role: head}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: creche-ray
spec:
  podSelector:
    matchLabels: {group: creche-ray}
  ingress:
    - from:
        - podSelector:
            matchLabels: {group: creche-ray}
    - ports:
        - port: 8000
