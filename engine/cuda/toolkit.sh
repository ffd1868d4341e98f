#!/usr/bin/env bash
# Usage: toolkit.sh NVCC [ARCHITECTURE]...
#
# Prints the folder of the toolkit's libraries, and then the architectures to build for, in rising
# order. Each is a number such as 90, `native` for this machine's GPUs, or `all`.
set -euo pipefail
nvcc=$1
shift

fail() {
    echo "$*" >&2
    exit 1
}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
echo '#include <cublas_v2.h>' >"$work/probe.cu"
"$nvcc" -E "$work/probe.cu" -o "$work/probe.ii" 2>"$work/errors" ||
    fail "nvcc cannot compile with cuBLAS: $(grep -m1 . "$work/errors")"

# Where nvcc itself would look, and then where distributions put them.
mapfile -t folders < <("$nvcc" --dryrun "$work/probe.o" 2>&1 | sed -n 's/^#\$ LIBRARIES=//p' |
    tr -d '"' | tr ' ' '\n' | sed -n 's/^-L//p')
folders+=("$(dirname "$(cc -print-file-name=libcudart_static.a)")")
found=
for folder in "${folders[@]}"; do
    [[ -z $found && -e $folder/libcudart_static.a ]] && found=$(realpath "$folder")
done
[[ $found ]] || fail "nvcc's toolkit has no libcudart_static.a"
echo "$found"

# dp4a came with sm_61.
known=$("$nvcc" --list-gpu-code | sed 's/^sm_//' | awk '$1 + 0 >= 61' | sort -n)
native() {
    nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d . |
        grep -xF "$known"
}
for wanted in "$@"; do
    case $wanted in
    # A GPU runs the code of an earlier one of its generation.
    all) printf '%s\n' 61 70 75 80 86 89 90 100 120 | grep -xF "$known" ;;
    # Without a GPU, the oldest with tensor cores, whose PTX serves all later ones.
    native) native || echo 75 ;;
    *)
        grep -xF -- "$wanted" <<<"$known" ||
            fail "nvcc_architectures has $wanted, but this nvcc builds for" \
                "$(xargs <<<"$known"); sm_61 to sm_72 need CUDA 12"
        ;;
    esac
done | sort -nu | xargs
