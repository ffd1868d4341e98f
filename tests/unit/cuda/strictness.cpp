/* The stand-in for CUDA catches each kind of fault that it is there for. */
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

extern "C" {
#include <cmocka.h>
}
#include <cublas_v2.h>
#include <mma.h>

extern uint8_t bh_shared_memory[];

namespace
{

constexpr size_t BYTES = 1024;

cudaStream_t stream;
uint32_t *device; /* BYTES of each */
uint32_t *pinned;

void open_device()
{
    int count = 0;
    cudaGetDeviceCount(&count);
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    cudaMalloc(reinterpret_cast<void **>(&device), BYTES);
    cudaHostAlloc(reinterpret_cast<void **>(&pinned), BYTES, 0);
}

void close_device()
{
    cudaStreamDestroy(stream);
    cudaFree(device);
    cudaFreeHost(pinned);
}

void queue(void (*kernel)(uint32_t), uint32_t threads = 64, size_t shared = 0, uint32_t value = 0)
{
    void *arguments[] = {&value};
    cudaLaunchKernel(kernel, dim3(1), dim3(threads), arguments, shared, stream);
}

uint32_t fetch(size_t index = 0)
{
    cudaMemcpyAsync(pinned, device, BYTES, cudaMemcpyDeviceToHost, stream);
    cudaStreamSynchronize(stream);
    return pinned[index];
}

/* The misuse must end a process: by the stand-in, with these words, or else by the hardware's or a
 * sanitizer's means. */
void assert_caught(const char *words, void (*misuse)())
{
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_DUMPABLE, 0);
        dup2(ends[1], STDERR_FILENO);
        signal(SIGSEGV, SIG_DFL);
        signal(SIGILL, SIG_DFL);
        open_device();
        misuse();
        fetch();
        _exit(0);
    }
    close(ends[1]);
    char said[4096] = "";
    size_t length = 0;
    for (ssize_t got; (got = read(ends[0], said + length, sizeof said - 1 - length)) > 0;)
        length += (size_t)got;
    close(ends[0]);
    int status = 0;
    waitpid(child, &status, 0);
    if (status == 0 || !strstr(said, words))
        fail_msg("the status is %#x, and \"%s\" is not in \"%s\"", status, words, said);
}

void store_value(uint32_t value)
{
    device[threadIdx.x] = value;
}

void work_waits_for_its_own_stream(void **)
{
    open_device();
    assert_int_equal(fetch(), 0xFFFFFFFF);
    cudaStream_t other = nullptr;
    cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking);
    pinned[0] = 1;
    cudaMemcpyAsync(device, pinned, 4, cudaMemcpyHostToDevice, stream);
    cudaMemcpyAsync(pinned + 1, device, 4, cudaMemcpyDeviceToHost, stream);
    cudaStreamSynchronize(other);
    assert_int_equal(pinned[1], 0xFFFFFFFF);
    pinned[0] = 2;
    cudaStreamSynchronize(stream);
    assert_int_equal(pinned[1], 2);
    cudaStreamDestroy(other);
    close_device();
}

void a_graph_keeps_the_arguments_of_its_capture(void **)
{
    open_device();
    uint32_t value = 7;
    void *arguments[] = {&value};
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed);
    cudaLaunchKernel(store_value, dim3(1), dim3(32), arguments, 0, stream);
    value = 8;
    cudaStreamEndCapture(stream, &graph);
    cudaGraphInstantiateWithFlags(&executable, graph, 0);
    cudaGraphDestroy(graph);
    assert_int_equal(fetch(), 0xFFFFFFFF);
    cudaGraphLaunch(executable, stream);
    assert_int_equal(fetch(), 7);
    cudaGraphExecDestroy(executable);
    close_device();
}

/* Thread 0 writes, and the others read after a barrier of the given width: 0, a warp or more. */
void share_word(uint32_t barrier)
{
    if (threadIdx.x == 0)
        bh_shared_memory[0] = 5;
    if (barrier > 32)
        __syncthreads();
    else if (barrier > 0)
        __syncwarp();
    device[threadIdx.x] = bh_shared_memory[0];
}

void a_missing_barrier_shows_in_one_of_the_orders(void **)
{
    for (bool is_reversed : (const bool[]){true, false}) {
        setenv("STAND_IN_CUDA_REVERSE", is_reversed ? "1" : "0", 1);
        open_device();
        for (uint32_t barrier = 0; barrier <= 64; barrier += 32) {
            queue(share_word, 64, 4, barrier);
            assert_int_equal(fetch(1), is_reversed && barrier < 32 ? 0xFF : 5);
            assert_int_equal(fetch(63), is_reversed && barrier < 64 ? 0xFF : 5);
        }
        close_device();
    }
}

void memory_is_out_of_reach_for_the_host_and_for_other_devices(void **)
{
    assert_caught("", [] { *static_cast<volatile uint32_t *>(device) = 1; });
    assert_caught("", [] {
        fetch();
        pinned[0] = *static_cast<volatile uint32_t *>(device);
    });
    assert_caught("", [] {
        cudaSetDevice(1);
        cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
        queue(store_value);
        cudaStreamSynchronize(stream);
        _exit(0);
    });
    assert_caught("this thread's is 1", [] {
        cudaSetDevice(1);
        queue(store_value);
    });
}

void overruns_are_caught(void **)
{
    assert_caught("", [] { queue(store_value, BYTES / 4 + 32); });
    assert_caught("", [] { queue([](uint32_t) { bh_shared_memory[threadIdx.x] = 0; }, 64, 48); });
    assert_caught("a copy's target", [] {
        cudaMemcpyAsync(device + 1, pinned, BYTES, cudaMemcpyHostToDevice, stream);
    });
    assert_caught("pinned memory", [] {
        static uint32_t ordinary;
        cudaMemcpyAsync(device, &ordinary, 4, cudaMemcpyHostToDevice, stream);
    });
    assert_caught("cuBLAS's C", [] {
        cublasHandle_t handle = nullptr;
        const float factors[] = {1, 0};
        cublasCreate_v2(&handle);
        cublasSetStream_v2(handle, stream);
        cublasSetWorkspace_v2(handle, device, BYTES);
        cublasGemmEx(handle, CUBLAS_OP_T, CUBLAS_OP_N, 17, 16, 1, factors, device, CUDA_R_32F, 1,
                     device, CUDA_R_32F, 1, factors + 1, device, CUDA_R_32F, 17, CUBLAS_COMPUTE_32F,
                     CUBLAS_GEMM_DEFAULT);
    });
}

void load_operand(uint32_t offset)
{
    using namespace nvcuda;
    wmma::fragment<wmma::matrix_a, 16, 16, 16, __half, wmma::row_major> operand;
    wmma::load_matrix_sync(operand, reinterpret_cast<__half *>(device + offset), 16);
}

void misaligned_accesses_are_caught(void **)
{
    assert_caught("", [] {
        queue([](uint32_t) { device[0] = __ldg(reinterpret_cast<uint4 *>(device + 2)).x; });
    });
    assert_caught("", [] {
        queue([](uint32_t) { *reinterpret_cast<uint4 *>(device + 1) = make_uint4(1, 2, 3, 4); });
    });
    assert_caught("an address that 32 divides", [] { queue(load_operand, 32, 0, 4); });
}

void threads_that_part_ways_are_caught(void **)
{
    assert_caught("part ways", [] {
        queue([](uint32_t) {
            if (threadIdx.x < 32)
                __syncthreads();
        });
    });
    assert_caught("part ways", [] {
        queue([](uint32_t value) {
            if (threadIdx.x != 9)
                __shfl_xor_sync(0xFFFFFFFF, value, 1);
        });
    });
    assert_caught("calls of wmma", [] {
        queue([](uint32_t) {
            if (threadIdx.x != 9)
                load_operand(0);
        });
    });
    assert_caught("different operands",
                  [] { queue([](uint32_t) { load_operand(threadIdx.x % 2 * 8); }); });
}

void a_launch_keeps_within_the_devices_limits(void **)
{
    assert_caught("1056 threads", [] { queue(store_value, 1056); });
    assert_caught("more than its kernel asked for", [] { queue(store_value, 32, 49 << 10); });
    assert_caught("more than the device has", [] {
        cudaFuncSetAttribute(store_value, cudaFuncAttributeMaxDynamicSharedMemorySize, 228 << 10);
    });
    setenv("STAND_IN_CUDA_CAPABILITY", "61", 1);
    assert_caught("no tensor cores", [] { queue(load_operand); });
    unsetenv("STAND_IN_CUDA_CAPABILITY");
}

void streams_keep_the_rules_of_capture(void **)
{
    assert_caught("while it is being captured",
                  [] { cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed); });
    assert_caught("the default stream", [] { cudaStreamSynchronize(nullptr); });
}

} // namespace

int main()
{
    const CMUnitTest tests[] = {
        cmocka_unit_test(work_waits_for_its_own_stream),
        cmocka_unit_test(a_graph_keeps_the_arguments_of_its_capture),
        cmocka_unit_test(a_missing_barrier_shows_in_one_of_the_orders),
        cmocka_unit_test(memory_is_out_of_reach_for_the_host_and_for_other_devices),
        cmocka_unit_test(overruns_are_caught),
        cmocka_unit_test(misaligned_accesses_are_caught),
        cmocka_unit_test(threads_that_part_ways_are_caught),
        cmocka_unit_test(a_launch_keeps_within_the_devices_limits),
        cmocka_unit_test(streams_keep_the_rules_of_capture),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
