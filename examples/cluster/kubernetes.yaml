# Not run on a real Kubernetes cluster. Two pods of four workers each, as an indexed Job.
# The pods share no home folder, so they take the job's key from a Secret. Make that first:
#   openssl rand -hex 32 | kubectl create secret generic fashion --from-file=key=/dev/stdin
apiVersion: v1
kind: Service
metadata:
  name: fashion
spec:
  clusterIP: None  # Gives each pod a name, such as fashion-0.fashion.
  publishNotReadyAddresses: true
  selector:
    job-name: fashion
---
apiVersion: batch/v1
kind: Job
metadata:
  name: fashion
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    spec:
      subdomain: fashion
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 120
      containers:
        - name: train
          image: your-image-with-tf-crossdev
          command:
            - tf-crossdev
            - run
            - --nproc-per-node=4
            - --nnodes=2
            - --node-rank=$(NODE_RANK)
            - --master-addr=fashion-0.fashion
            - --max-restarts=3
            - examples/fashion_mnist.py
            - --backup_dir=/backup/fashion
          env:
            - name: TF_CROSSDEV_JOB
              valueFrom:
                secretKeyRef:
                  name: fashion
                  key: key
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          volumeMounts:
            - name: backup
              mountPath: /backup
      volumes:
        - name: backup
          persistentVolumeClaim:
            claimName: your-claim
