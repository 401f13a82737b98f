# What job scripts do around their training.
set -eu -o pipefail
mkdir -p runs/1/logs && echo one | tee runs/1/logs/out >> c
cp -a a runs/1/code && mv a a.old && ln -s runs/1 latest && ln c hard
sed -i s/user/USER/ a.old/b/c b/a
tar czf runs/all.tgz a.old b && rm -rf b && mkdir b && tar xzf runs/all.tgz -C b
(cd latest/code && touch stamp && ls && cat ../../../c && basename "$(pwd -P)")
printf '#!/bin/sh\necho run $1\n' > a.old/c && chmod +x a.old/c && a.old/c here
env -i /bin/cat latest/logs/out
LD_PRELOAD=libm.so.6 sh -c 'echo allocator > runs/2 && cat runs/2'
echo staged > "$(mktemp -p runs)" && cat runs/tmp.* && rm runs/tmp.*
echo out > /dev/stdout | cat
mkfifo pipe && (echo piped > pipe &) && cat pipe
find . -printf '%p %y\n' | sort
grep -r USER . | sort
