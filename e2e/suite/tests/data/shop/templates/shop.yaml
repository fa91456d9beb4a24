apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: db
spec:
  replicas: {{ .Values.volumes }}
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: db}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
  template:
    metadata:
      labels: {app: db}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: main
          image: busybox:1.35
          # The log alternates, unless two pods overlap or one is killed.
          command:
            - sh
            - -c
            - >-
              trap 'echo stopped >>/data/log; exit' TERM; echo started >>/data/log;
              [ -e /data/rows ] || head -c 1048576 /dev/urandom >/data/rows;
              while :; do sleep 3600 & wait; done
          volumeMounts: [{name: data, mountPath: /data}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata:
      labels: {app: web}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: busybox:1.35
          command: [sh, -c, "echo open >/tmp/index.html; exec httpd -f -p 8080 -h /tmp"]
---
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  type: NodePort
  clusterIP: {{ .Values.clusterIP }}
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080, nodePort: {{ .Values.nodePort }}}]
---
apiVersion: v1
kind: Secret
metadata:
  name: db
data:
  password: {{ .Values.password | b64enc }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: clerks
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: view}
subjects: [{kind: User, name: ada}]
