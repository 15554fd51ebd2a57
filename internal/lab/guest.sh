# shellcheck shell=bash
# What kernel-lab and systemd-lab share: their common options, Debian's packages and
# kernels, and running QEMU. Any number of labs may start at once.
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=.ci/lib.sh
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../../.ci/lib.sh"

lab=${0##*/} arch=amd64 layout=v2 limit=300 files=() command=() guest=''
cache=${XDG_CACHE_HOME:-$HOME/.cache}/jobstep-labs
mkdir -p "$cache"
tmp=$(mktemp -d)
root=$tmp/root # becomes the guest's /
trap '[[ -z $guest ]] || kill "$guest" 2>/dev/null; rm -rf "$tmp"' EXIT
umask 022

die() { echo "$lab: $*" >&2; exit 125; }
usage() { sed -n '2,/^[^#]/s/^# \?//p' "$0"; }

# parse_arguments ARGUMENT... sets layout, limit, files and command. It hands any other
# option to the lab's function take_switch or, with its value, to take_option.
parse_arguments() {
	while [[ ${1-} != -- ]]; do
		case ${1-} in
		-h | --help) usage; exit ;;
		--cgroup) layout=${2-} ;;
		--add) files+=("${2-}") ;;
		--timeout) limit=${2-} ;;
		*)
			if take_switch "${1-}"; then
				shift
				continue
			fi
			take_option "${1-}" "${2-}" || { usage >&2; exit 125; }
			;;
		esac
		shift 2 || die "$1 needs a value"
	done
	[[ $layout =~ ^(v1|v2|hybrid)$ ]] || die "unknown cgroup layout: $layout"
	[[ $limit =~ ^[1-9][0-9]*$ ]] || die "bad timeout: $limit"
	[[ -f ${2-} && -x $2 ]] || die "not an executable file: ${2-}"
	files+=("$2")
	command=("/lab/${2##*/}" "${@:3}")
}

# cached NAME BUILD [ARGUMENT...] makes the directory $cache/NAME unless it exists.
# BUILD runs in a scratch directory and fills $out. Other labs wait for it.
cached() {
	local entry=$cache/$1
	local out=$entry.new
	[[ ! -d $entry ]] || return 0
	{
		flock 9
		[[ ! -d $entry ]] || return 0
		rm -rf "$out"
		mkdir "$out"
		# Only the wait is tested: within an if, || or &&, BUILD would lose set -e.
		(cd "$(mktemp -d -p "$tmp")" && "${@:2}") &>"$tmp/log" </dev/null &
		wait $! || die "cannot build $1: $(tail "$tmp/log")"
		mv "$out" "$entry"
	} 9>"$entry.lock"
}

# use_suite SUITE [ARCH] sets apt to the options for fetching packages of that Debian
# release into ./apt, from the host's mirror. That needs no root.
use_suite() {
	local host mirror state=$PWD/apt for=${2:-$arch}
	host=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
	# shellcheck disable=SC2016 # apt expands it
	mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $host" | sed -n 1p)
	[[ $mirror ]] || die "apt has no source for Debian's $host"
	mkdir -p "$state"/{lists,archives}/partial
	echo "deb [arch=$for target=Packages signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $1 main" >"$state/list"
	: >"$state/status"
	apt=(-o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state"
		-o "Dir::Etc::SourceList=$state/list" -o Dir::Etc::SourceParts=- -o Debug::NoLocking=1
		-o "APT::Architecture=$for" -o "APT::Architectures=$for" -o "APT::Sandbox::User=$(id -un)")
	apt-get "${apt[@]}" --error-on=any update
}

# unpack DIRECTORY PACKAGE... unpacks packages of the suite in use and their dependencies.
# It does not configure them, so it takes seconds.
unpack() {
	local deb
	apt-get "${apt[@]}" install -y --download-only --no-install-recommends "${@:2}" usr-is-merged
	mkdir -p "$1"/usr/{bin,sbin,lib,lib64}
	ln -s usr/{bin,sbin,lib,lib64} "$1"
	for deb in apt/archives/*.deb; do
		dpkg-deb --fsys-tarfile "$deb" | tar -x -C "$1" --keep-directory-symlink --no-same-owner \
			--exclude=./usr/share/{doc,man,locale,info} --exclude='./usr/lib/*/'{gconv,perl-base}
	done
}

# build_busybox ARCH keeps Debian 12's, so that the same commands work on every kernel.
build_busybox() {
	use_suite bookworm "$1"
	apt-get "${apt[@]}" download busybox-static
	dpkg-deb -x busybox-static_*.deb busybox
	cp "$(find busybox -type f -path '*/bin/busybox')" "$out/"
}

# build_kernel SUITE keeps the suite's kernel as vmlinux, and the modules that guests
# may want as the trees base and nfs. Later releases split it into several packages.
build_kernel() {
	local deb packages flavour=cloud-amd64
	[[ $arch == amd64 ]] || flavour=arm64-16k # so that one guest has pages of another size
	use_suite "$1"
	mapfile -t packages < <(apt-cache "${apt[@]}" depends --recurse --important "linux-image-$flavour" |
		grep -E '^linux-(image|binary|modules)-[0-9]')
	apt-get "${apt[@]}" download "${packages[@]}"
	for deb in linux-*.deb; do dpkg-deb -x "$deb" linux; done
	local image release
	image=$(find linux -type f -name 'vmlinuz*' -print -quit)
	release=$(find linux -type d -path '*/lib/modules/*' -printf %f -quit)
	if [[ $arch == amd64 ]]; then
		decompress_kernel "$image" >"$out/vmlinux"
	else
		cp "$image" "$out/vmlinux"
	fi

	local base='brd|loop|fuse' nfs='sunrpc|grace|lockd|nfs_acl|auth_rpcgss|netfs|fscache|dns_resolver|nfs|nfsv3|nfsv4|nfsd'
	keep_modules "$out/base" "$release" "$base"
	keep_modules "$out/nfs" "$release" "$base|$nfs"
}

# decompress_kernel VMLINUZ prints the ELF image within, which QEMU boots directly.
# The fields are those of Linux's x86 boot protocol. The last four bytes give the size.
decompress_kernel() {
	local sectors offset length
	sectors=$(od -An -tu1 -j $((0x1f1)) -N1 "$1")
	read -r offset length < <(od -An -tu4 -j $((0x248)) -N8 "$1")
	dd if="$1" of=payload iflag=skip_bytes,count_bytes bs=1M skip=$(((sectors + 1) * 512 + offset)) count=$((length - 4))
	zstd -dc payload 2>/dev/null || lz4 -dc payload
}

# keep_modules TREE RELEASE NAMES copies the modules that match from ./linux, ready for modprobe.
keep_modules() {
	local directory=$1/lib/modules/$2
	mkdir -p "$directory"
	find linux -regextype posix-extended -regex ".*/($3)\.ko(\.xz)?" -exec cp -t "$directory" {} +
	find "$directory" -name '*.xz' -exec "$host_busybox" unxz {} +
	"$host_busybox" depmod -b "$1" "$2"
}

# use_kernel SUITE sets linux to the directory that build_kernel has filled.
use_kernel() {
	local qemu=qemu-system-x86
	[[ $arch == amd64 ]] || qemu='qemu-system-arm'
	need_packages "$qemu" debian-archive-keyring lz4 zstd &>"$tmp/log" || die "cannot get QEMU: $(tail "$tmp/log")"
	cached busybox-amd64 build_busybox amd64
	host_busybox=$cache/busybox-amd64/busybox
	cached "linux-$1-$arch" build_kernel "$1"
	# shellcheck disable=SC2034 # the labs read it
	linux=$cache/linux-$1-$arch
}

# pack DIRECTORY prints it as an initramfs. Several may be joined.
pack() {
	(cd "$1" && find . | "$host_busybox" cpio -o -H newc -R 0:0 2>"$tmp/pack-log") ||
		die "cannot pack $1: $(tail "$tmp/pack-log")"
}

# add_command puts the user's files into /lab, and writes /lab-run, which runs the
# command, reports its status and ends the guest.
add_command() {
	local word
	mkdir -p "$root/lab"
	cp -RL -- "${files[@]}" "$root/lab/" || die "cannot copy files into the guest"
	for word in "${command[@]}"; do
		printf "'%s' " "${word//\'/\'\\\'\'}"
	done >"$root/command"
	install /dev/stdin "$root/lab-run" <<-'END'
		#!/bin/sh
		# The kernel's messages use the first serial port, the command the second.
		if [ -c /dev/ttyAMA0 ]; then exec 3>/dev/ttyS0; else exec 3>/dev/ttyS1; fi
		stty raw -echo 115200 <&3
		sh -c "cd /lab && exec $(cat /command)" </dev/null >&3 2>&3 3>&-
		status=$?
		stty -raw <&3 # returns once pending output has been sent
		echo "<0>lab-status=$status" >/dev/kmsg
		echo b >/proc/sysrq-trigger # A proper reboot would wait for a dead NFS server.
	END
}

# boot KERNEL WORDS [QEMU OPTION...] runs the guest from $tmp/initrd, with more words
# for the kernel's command line, and returns the command's status.
boot() {
	local result=0 status
	# Under load the kernel's check of the timer fails, and it panics. The rest saves time.
	local words='quiet panic=-1 no_timer_check mitigations=off init_on_alloc=0 cryptomgr.notests norandmaps'
	local qemu
	if [[ $arch == amd64 ]]; then
		# QEMU is slow at five-level paging, and at the bytewise copies that ERMS invites.
		qemu=(qemu-system-x86_64 -cpu 'max,la57=off,erms=off' -serial "file:$tmp/console" -serial stdio)
		words+=' console=ttyS0'
	else
		# Likewise at pointer authentication and SVE. This board has one serial port of its own.
		qemu=(qemu-system-aarch64 -M virt -cpu 'max,pauth=off,sve=off' -serial "file:$tmp/console"
			-chardev 'stdio,id=output' -device 'pci-serial,chardev=output')
		words+=' console=ttyAMA0'
	fi
	: >"$tmp/console"
	# One thread for all CPUs: with more, QEMU 7.2 can keep a stale translation of code that
	# the kernel patches, as it does for each v1 freeze, and a CPU then spins for ever.
	timeout --foreground -k 5 "$limit" "${qemu[@]}" -accel tcg,thread=single -nodefaults -nic none -display none -no-reboot \
		-kernel "$1" -initrd "$tmp/initrd" -append "$words $2" "${@:3}" </dev/null 2>"$tmp/log" &
	guest=$!
	wait "$guest" || result=$?
	guest=''

	status=$(sed -n 's/.*lab-status=\([0-9]*\).*/\1/p' "$tmp/console")
	[[ -z $status ]] || return "$status"
	if ((result == 124)); then
		echo "$lab: timed out after $limit s"$'\n'"$(tail -n 40 "$tmp/console")" >&2
		exit 124
	fi
	die "the guest stopped without a result:"$'\n'"$(cat "$tmp/log" "$tmp/console" | tail -n 60)"
}
