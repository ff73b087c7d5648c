# shellcheck shell=bash
# What the scripts in tools/ and .ci/run share. They source it from the top of the checkout.

# Debian's and Ubuntu's names. Each list is what its step needs beyond the one before.
# shellcheck disable=SC2034
{
    BUILD_PACKAGES=(
        gcc g++ libc6-dev meson ninja-build pkg-config
        libjansson-dev libprotobuf-c-dev libuv1-dev libyaml-dev protobuf-c-compiler
        libhiredis-dev libmicrohttpd-dev libssl-dev libsystemd-dev
        dpkg-dev # Without it Meson installs into lib64, where Debian looks for no library.
    )
    TEST_PACKAGES=(
        libcmocka-dev patchelf python3-dev python3-protobuf python3-pytest python3-pytest-xdist
        libopenmpi-dev openmpi-bin redis-tools libfaketime iproute2 openssl elfutils python3-yaml
        clang cmake groff-base libboost-context-dev libclang-rt-dev protobuf-compiler spin strace
        gfortran
    )
    DEB_PACKAGES=(build-essential debhelper fakeroot libopenmpi-dev systemd)
    GUEST_PACKAGES=(debootstrap e2fsprogs qemu-system-x86)
    CI_PACKAGES=(
        clang-format clang-tidy git lintian python3-matplotlib python3-venv shellcheck
        hipcc libamdhip64-dev rocm-device-libs
    )
    # Those of enterprise Linux 8.
    OLDEST_GLIBC=2.28
    OLDEST_GCC=8
    OLDEST_TOOLCHAIN=$PWD/build-toolchains/glibc-$OLDEST_GLIBC
}

say() {
    echo "==> $*"
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

install_missing() {
    if ! command -v apt-get >/dev/null; then
        say "This is not Debian or Ubuntu. Going on, in the hope that these are here: $*"
        return
    fi
    local package missing=()
    for package in "$@"; do
        dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    if ((EUID != 0)) && ! command -v sudo >/dev/null; then
        echo "Packages are missing, and there is no sudo. As root: apt-get install ${missing[*]}" >&2
        return 1
    fi
    say "Installing with apt-get$( ((EUID == 0)) || echo ', through sudo'): ${missing[*]}"
    # One broken source makes the update fail, though the others are enough.
    as_root apt-get update -qq || true
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# Prints cuda or hip for each kind of card that is here.
card_vendors() {
    if [[ -e /dev/nvidiactl ]] || nvidia-smi -L &>/dev/null; then echo cuda; fi
    if [[ -e /dev/kfd ]]; then echo hip; fi
}

# The vendors' installers leave their compilers off the PATH.
find_gpu_compilers() {
    PATH=$PATH:/usr/local/cuda/bin:/opt/rocm/bin
    local vendor
    local -A compiler=([cuda]=nvcc [hip]=hipcc) toolkit=([cuda]="the CUDA toolkit" [hip]=ROCm)
    for vendor in $(card_vendors); do
        command -v "${compiler[$vendor]}" >/dev/null ||
            say "There is a GPU but no ${compiler[$vendor]}. To use the GPU, install" \
                "${toolkit[$vendor]}, remove the build folder and run this again."
    done
}

# Sets CC to the oldest compiler. Its prefix also has Muster's dependencies and the oldest Python.
oldest_toolchain_use() {
    if [[ ! -x $OLDEST_TOOLCHAIN/bin/python ]]; then
        say "Installing glibc $OLDEST_GLIBC and GCC $OLDEST_GCC from conda-forge"
        micromamba create --quiet --yes --prefix "$OLDEST_TOOLCHAIN" -c conda-forge \
            "sysroot_linux-64=$OLDEST_GLIBC" "gcc_impl_linux-64=$OLDEST_GCC" python=3.10 \
            cmocka jansson libhiredis libuv protobuf-c yaml
    fi
    export CC=$OLDEST_TOOLCHAIN/bin/x86_64-conda-linux-gnu-gcc
}

# configure FOLDER [OPTION...]. A folder that is set up keeps its other options.
configure() {
    local folder=$1 log
    shift
    if [[ ! -f $folder/build.ninja ]]; then
        say "Setting up $folder"
        log=$(meson setup "$folder" "$@" 2>&1) && return
    else
        # Meson remembers what it did not find, and that may have been installed since.
        log=$(meson setup --reconfigure "$folder" "$@" 2>&1) && return
    fi
    echo "$log" >&2
    return 1
}

# Prints the user's own Python if it has pytest, else the one that the packages are for.
test_python() {
    if python3 -c 'import pytest, xdist, google.protobuf' 2>/dev/null || [[ ! -x /usr/bin/python3 ]]; then
        echo python3
    else
        echo /usr/bin/python3
    fi
}

# compile FOLDER [TARGET...]. Shows progress on a terminal, and elsewhere only what went wrong.
compile() {
    say "Building in $1"
    if [[ -t 1 ]]; then
        ninja -C "$@"
    else
        ninja -C "$@" | sed -e '/^\[[0-9]*\/[0-9]*\]/d' -e '/^ninja: \(Entering\|no work\)/d'
    fi
}
