#!/usr/bin/env bash
# Builds the test bed for dev/wine.sh from nothing: Wine, and the Windows builds of Python, git, PowerShell, Node, DSH
# and Codex. It takes about two minutes and 3.5 GB. Usage: wine_bed.sh FOLDER
set -euo pipefail
bed=$(realpath -m "$1")
root=$bed/root c=$bed/root/prefix/drive_c
[ ! -e "$bed" ] || { echo "$bed exists but is no finished bed; remove it, or name another in BED" >&2; exit 2; }
mkdir -p "$bed"/work/{lists/partial,cache}
cd "$bed/work"
export DEBIAN_FRONTEND=noninteractive LC_ALL=C MAMBA_ROOT_PREFIX=$bed/work/mamba
step() { echo "[${SECONDS}s] $*"; }

step "Debian's tools"
apt-get update -qq
apt-get -o DPkg::Lock::Timeout=600 install -y -qq --no-install-recommends \
  mmdebstrap gcc-mingw-w64-x86-64-win32 libz-mingw-w64-dev make iproute2 xz-utils >/dev/null
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)

step "git.exe from Debian's source, in the background"  # It lacks Git for Windows' patches, such as core.longpaths.
echo "deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >sources.list
apt=(apt-get -qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=/dev/null
  -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/cache" -o APT::Sandbox::User=root)
"${apt[@]}" update
"${apt[@]}" source --download-only git >/dev/null
mkdir git && tar xf git_*.orig.tar.xz -C git --strip-components=1
make -C git -j2 uname_S=MINGW MSYSTEM=MINGW64 CC=x86_64-w64-mingw32-gcc AR=x86_64-w64-mingw32-ar \
  RC='x86_64-w64-mingw32-windres -O coff' CFLAGS='-O0 -w' LDFLAGS=-static USE_LIBPCRE= NEEDS_LIBICONV= \
  HAVE_LIBCHARSET_H= NO_ICONV=1 NO_GETTEXT=1 NO_OPENSSL=1 NO_CURL=1 NO_EXPAT=1 git.exe >git.log 2>&1 &
building=$!

step "Wine 10, in a Debian 13 chroot"  # Debian 12's Wine 8 cannot start DSH's V8.
mmdebstrap --quiet --variant=essential --include=wine,wine64,locales trixie "$root" "$mirror" >wine.log 2>&1
chroot "$root" localedef -i zh_CN -f UTF-8 zh_CN.UTF-8  # From this, Wine takes code page 936.
mkdir "$root/product"
echo '127.0.0.1 localhost' >"$root/etc/hosts"
# Rust unlocks a file twice and expects STATUS_RANGE_NOT_LOCKED. Wine says FILE_LOCK_CONFLICT, which stops Codex.
python3 - "$root/usr/lib/wine/wineserver64" <<'PY'
import pathlib, re, sys
file = pathlib.Path(sys.argv[1])
unlock_fd = rb"(?s)(\xc7\x05....)\x54(\0\0\xc0\x48\x85\xc0\x74\x0a\xc7\x80....)\x54(\0\0\xc0\xc3)"
data, count = re.subn(unlock_fd, rb"\1~\2~\3", file.read_bytes())
file.write_bytes(data) if count == 1 else print("wineserver has changed and is left as it is; Codex may not start")
PY

cat >"$bed/win" <<'SH'
#!/usr/bin/env bash
# Runs a shell line in the chroot, with only loopback. Every process ends with it. PRODUCT appears read-only.
root=$(dirname "$(realpath "$0")")/root
exec unshare --net --mount --pid --fork --kill-child bash -ec '
  ip link set lo up
  mount -t proc proc "$1/proc"; mount --rbind /dev "$1/dev"; mount -t sysfs -o ro sysfs "$1/sys"
  [ -z "${PRODUCT:-}" ] || mount --bind -o ro "$PRODUCT" "$1/product"
  exec chroot "$1" env -i PATH=/usr/bin HOME=/root USER="测试 a" LANG=zh_CN.UTF-8 XDG_RUNTIME_DIR=/tmp \
    WINEPREFIX=/prefix WINEDEBUG=-all WINEDLLOVERRIDES="mshtml,winedbg.exe,wbemprox=" bash -ec "$2; exit"
' - "$root" "$1"
SH
chmod +x "$bed/win"  # wbemprox is off because pip can hang in Python's WMI query.

step "The prefix"
# Python gets Microsoft's own C runtime, which conda-forge ships. Wine's `_locking` sets no errno.
"$bed/win" 'WINEDLLOVERRIDES=mscoree,mshtml= wine wineboot -i
  wine reg add "HKCU\Software\Wine\AppDefaults\python.exe\DllOverrides" /v ucrtbase /d native,builtin /f
  wineserver -w' >prefix.log 2>&1 </dev/null

step "Python, PowerShell and Node from conda-forge; DSH from PyPI; Codex from npm"
conda() { micromamba create -y -q -p "$PWD/$1" --platform win-64 --override-channels -c conda-forge "$2" >>conda.log 2>&1; }
conda Python314 python=3.14  # conda-forge has no 3.15 for Windows yet.
conda Python310 python=3.10  # For a project's own virtual environment.
conda pwsh powershell=7.5
conda node nodejs=22
mkdir -p "$c/Program Files/PowerShell" "$c"/{Git/cmd,wheels,codex}
rm -rf Python31?/{lib,bin}  # Linux-style folders, which would clash with Lib.
mv Python31? "$c"
mv pwsh/powershell "$c/Program Files/PowerShell/7"
mv node "$c/Program Files/nodejs"
# As on a fresh Windows: scripts are forbidden, and Node's installer has made npm one.
echo '{"Microsoft.PowerShell:ExecutionPolicy": "Restricted"}' >"$c/Program Files/PowerShell/7/powershell.config.json"
cp "$c/Program Files/nodejs/"{node_modules/npm/bin/npm.ps1,}
python3 -m pip download -q --no-deps -d "$c/wheels" --platform win_amd64 --only-binary=:all: \
  deepseek-harness-runtime-bin==0.2.1rc2 setuptools >pip.log 2>&1
tar xzf "$(npm pack --silent @openai/codex@0.182.0-win32-x64)" -C "$c/codex" --strip-components=3

wait "$building"
cp git/git.exe "$c/Git/cmd/"
cd / && rm -rf "$bed/work"
touch "$bed/ready"
step "Done: $bed"
