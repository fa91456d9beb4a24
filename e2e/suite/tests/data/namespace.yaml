# A namespace to restore alone. Each object needs something else done to it.
apiVersion: v1
kind: ServiceAccount
metadata: {name: default}
imagePullSecrets: [{name: registry}]
---
apiVersion: v1
kind: Secret
metadata: {name: password}
stringData: {word: kept}
---
apiVersion: v1
kind: Secret
metadata: {name: token, annotations: {kubernetes.io/service-account.name: default}}
type: kubernetes.io/service-account-token
---
apiVersion: v1
kind: ConfigMap
metadata: {name: refused}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: scratch, labels: {scratch: "true"}}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: quota}
spec: {hard: {count/deployments.apps: "5"}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "shop:view"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: view}
subjects: [{kind: ServiceAccount, name: default, namespace: shop}]
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec: {type: NodePort, selector: {app: web}, ports: [{port: 80, targetPort: 8080}]}
---
apiVersion: batch/v1
kind: Job
metadata: {name: waiting}
spec:
  suspend: true
  template: {spec: {restartPolicy: Never, containers: [{name: main, image: "busybox:1.35", command: ["true"]}]}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: done}
spec:
  template: {spec: {restartPolicy: Never, containers: [{name: main, image: "busybox:1.35", command: ["true"]}]}}
