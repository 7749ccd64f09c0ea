#!/usr/bin/env bash
# Runs dev/scenarios.py on Windows builds under Wine, as the user "测试 a" with code page 936 and no network.
# The first run builds the bed. It needs root on Debian x86-64, with micromamba and npm.
# Usage: [BED=FOLDER] dev/wine.sh [SCENARIO...]
set -euo pipefail
dev=$(dirname "$(realpath "$0")") bed=${BED:-$HOME/.cache/dsh-mcp-wine}
[ -e "$bed/ready" ] || bash "$dev/wine_bed.sh" "$bed"

# With no console at all, PowerShell runs nothing and exits 0. So the scenarios get a hidden one.
console='import subprocess as s,sys;sys.exit(s.call([sys.executable,*sys.argv[1:]],creationflags=s.CREATE_NO_WINDOW,stdin=s.DEVNULL,stdout=1,stderr=2))'
PRODUCT=$(dirname "$dev") timeout -s KILL 3600 "$bed/win" "
  rm -rf /prefix/drive_c/users/*/dsh-mcp-*
  export WINEPATH='C:\\Python314;C:\\Git\\cmd;C:\\codex\\bin;C:\\Program Files\\nodejs'
  export PIP_NO_INDEX=1 PIP_FIND_LINKS='C:\\wheels' OLD_PYTHON='C:\\Python310\\python.exe'
  wine C:/Python314/python.exe -c '$console' -B Z:/product/dev/scenarios.py --wine $*" </dev/null 2>&1 | cat
