#!/bin/sh
# Takes runc's place on the agent that faults hit. It holds up the container of a pod named starting-N until the
# pods are released, and passes every call on to the real runc.
previous=
for argument; do
  if [ "$previous" = --bundle ] && variable=$(grep -o '"NAME=starting-[0-9]*' "$argument/config.json"); then
    echo "starting ${variable#*=} - -" >>@LEDGER@/lines
    while [ -e @LEDGER@/hold ]; do sleep 0.2; done
  fi
  previous=$argument
done
exec /run/real-runc "$@"
