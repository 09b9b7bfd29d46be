#!/bin/sh
# Pack the GPU tier's check with all that it needs but a driver and glibc. Run it if there is a GPU.
# The tests come from the test build, with assertions, and what is timed from the release build.
# Usage: bundle.sh BUILD TEST_BUILD DIST
set -eu
build=$1
test_build=$2
mkdir -p "$3"
archive=$3/embtier-gpu-check.tar.gz
rm -f "$archive"
if ! grep -q /embtier_driver.dir "$build/CMakeFiles/TargetDirectories.txt"; then
    echo "The check needs the CUDA toolkit to build: put nvcc, 12.8 or later, on the PATH." >&2
    exit 1
fi
cmake --build "$test_build" --parallel "$(nproc)" --target test_gpu_card
cmake --build "$build" --parallel "$(nproc)" --target gpu_targets

bundle=$build/embtier-gpu-check
rm -rf "$bundle"
mkdir -p "$bundle/bin" "$bundle/lib" "$bundle/python"
cp tests/gpu/check.sh "$bundle/run"
chmod +x "$bundle/run"
# A program runs on any driver for its CUDA's major version, but cudaStreamGetDevice needs 12.8's.
nvcc=$(sed -n 's/^NVCC:FILEPATH=//p' "$build/CMakeCache.txt")
cuda=$("$nvcc" --version | sed -n 's/.*release \([0-9.]*\),.*/\1/p')
case $cuda in
12.*) driver="NVIDIA's driver 570 or later" ;;
13.*) driver="NVIDIA's driver 580 or later" ;;
*) driver="an NVIDIA driver" ;;
esac
echo "$driver, for CUDA $cuda" >"$bundle/driver"
cp "$test_build/tests/test_gpu_card" "$build/bin/gpu_targets" "$bundle/bin"
cp -r api/python/embtier tests/gpu/parity.py tests/gpu/gradients.py bench/torch/gpu_train.py "$bundle/python"
cp -r "$build/include" "$bundle"
find "$bundle/python" -name __pycache__ -prune -exec rm -r {} +
# The PMEM libraries are loaded by name, so ldd does not list them.
for name in libmemkind.so.0 libpmem.so.1; do cp "$(${CC:-cc} -print-file-name=$name)" "$bundle/lib"; done
ldd "$bundle"/bin/* "$bundle"/lib/* | awk '$2 == "=>" { print $3 }' | sort -u |
    grep -vE '/lib(c|m|dl|rt|pthread|resolv)\.so' | while read -r library; do
    cp "$library" "$bundle/lib"
done
ln -s libembtier.so.0 "$bundle/lib/libembtier.so"
cp "$build/lib/embtier_python.so" "$bundle/lib"
# In a folder of their own, so that they never stand in for PyTorch's.
mkdir "$bundle/lib/c++"
mv "$bundle"/lib/libstdc++* "$bundle"/lib/libgcc_s* "$bundle/lib/c++"
strip --strip-debug "$bundle"/bin/* "$bundle/lib/libembtier.so.0"

written=$(cat tests/gpu/*.c | grep -c '^Test(gpu,')
listed=$(LD_LIBRARY_PATH=$bundle/lib:$bundle/lib/c++ "$bundle/bin/test_gpu_card" --list |
    sed -n 's/^gpu: \([0-9]*\) tests$/\1/p')
if [ "${listed:-0}" != "$written" ]; then
    echo "test_gpu_card lists ${listed:-0} tests in the suite gpu, but tests/gpu has $written." >&2
    exit 1
fi
tar -C "$build" -czf "$archive" embtier-gpu-check

mebibytes=$(du -sm --apparent-size "$bundle" | cut -f 1)
echo "$archive unpacks to $mebibytes MiB."
[ "$mebibytes" -lt 50 ] || { echo "It must stay under 50 MiB." >&2 && exit 1; }
status=0
"$bundle/run" || status=$?
[ $status = 77 ] || exit $status
echo "NOTHING RAN ON A CARD. On a machine with one, unpack the bundle and start embtier-gpu-check/run."
