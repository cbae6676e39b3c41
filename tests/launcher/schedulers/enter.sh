#!/bin/sh
# enter.sh FOLDER NAMESPACE NAME COMMAND...: runs a command on a test host that has that name.
folder=$1 namespace=$2 name=$3
shift 3
exec nsenter --net="/run/netns/$namespace" unshare --uts --mount sh -c \
  'mount --bind "$0/hosts" /etc/hosts && hostname "$1" && shift && exec "$@"' "$folder" "$name" "$@"
