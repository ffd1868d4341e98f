/* The stand-in's streams, graphs and launches. Work happens as late as CUDA allows, which is when
 * its own stream is waited for, and with the arguments that it had when it was queued or captured.
 */
#include <map>
#include <memory>

#include "tests/unit/cuda/stand_in/internals.h"

namespace stand_in
{

struct Graph {
    int device;
    std::shared_ptr<std::vector<Work>> nodes;
};

struct Stream {
    int device;
    std::vector<Work> queue;
    Graph *capture;
};

namespace
{

constexpr size_t ORDINARY_SHARED_BYTES = 48 << 10;

int stream_count;
std::map<std::pair<int, AnyKernel>, size_t> allowed_shared_bytes;

void check_current(const Call &call, int device, const char *what)
{
    if (device != call.device)
        fault("%s belongs to device %d, but this thread's is %d", what, device, call.device);
}

} // namespace

bool has_streams()
{
    return stream_count > 0;
}

int device_of(const Stream *stream)
{
    if (!stream)
        fault("the default stream is used");
    return stream->device;
}

void enqueue(Stream *stream, Work work)
{
    (stream->capture ? *stream->capture->nodes : stream->queue).push_back(std::move(work));
}

cudaError_t allow_shared_bytes(AnyKernel kernel, int bytes)
{
    Call call;
    if ((size_t)bytes > shared_bytes_limit())
        fault("a kernel asks for %d bytes of shared memory, more than the device has", bytes);
    allowed_shared_bytes[{call.device, kernel}] = (size_t)bytes;
    return call.status;
}

cudaError_t launch(const Launch &launch, Stream *stream)
{
    Call call;
    check_current(call, device_of(stream), "a launch's stream");
    if (launch.grid.x == 0 || launch.grid.x > INT32_MAX || launch.block.x == 0 ||
        launch.block.x > MOST_THREADS || launch.block.x % WARP != 0)
        fault("a launch has %u blocks of %u threads", launch.grid.x, launch.block.x);
    if (launch.shared_bytes > ORDINARY_SHARED_BYTES &&
        launch.shared_bytes > allowed_shared_bytes[{call.device, launch.kernel}])
        fault("a launch has %zu bytes of shared memory, more than its kernel asked for",
              launch.shared_bytes);
    if (call.status != cudaSuccess)
        return call.status;
    const char *bytes = static_cast<const char *>(launch.arguments);
    enqueue(stream, [later = launch,
                     frozen = std::vector<char>(bytes, bytes + launch.argument_bytes)]() mutable {
        later.arguments = frozen.data();
        run_grid(later);
    });
    return cudaSuccess;
}

} // namespace stand_in

using namespace stand_in;

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags)
{
    Call call;
    if (flags != cudaStreamNonBlocking)
        fault("a stream would wait for the default one");
    if (call.status != cudaSuccess)
        return call.status;
    *stream = new Stream{call.device};
    stream_count++;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    Call call;
    int device = device_of(stream);
    if (stream->capture)
        fault("a stream is waited for while it is being captured");
    cudaError_t status = check_for_failure();
    if (status == cudaSuccess && !stream->queue.empty()) {
        expose_memory(device, true);
        for (const Work &work : stream->queue)
            work();
        expose_memory(device, false);
    }
    stream->queue.clear();
    return status;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    Call call;
    if (stream->capture || !stream->queue.empty())
        fault("a stream is destroyed before its work is done");
    delete stream;
    stream_count--;
    return call.status;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode)
{
    Call call;
    int device = device_of(stream);
    if (stream->capture)
        fault("a stream is captured twice");
    if (call.status == cudaSuccess)
        stream->capture = new Graph{device, std::make_shared<std::vector<Work>>()};
    return call.status;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph)
{
    Call call;
    std::unique_ptr<Graph> captured(stream->capture);
    stream->capture = nullptr;
    *graph = call.status == cudaSuccess ? captured.release() : nullptr;
    return call.status != cudaSuccess || *graph ? call.status : cudaErrorIllegalState;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long)
{
    Call call;
    check_current(call, graph->device, "a graph");
    if (call.status == cudaSuccess)
        *executable = new Graph(*graph);
    return call.status;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream)
{
    Call call;
    check_current(call, device_of(stream), "a graph's stream");
    check_current(call, executable->device, "a graph");
    if (stream->capture)
        fault("a graph is launched into a capture");
    if (call.status == cudaSuccess)
        enqueue(stream, [nodes = executable->nodes] {
            for (const Work &work : *nodes)
                work();
        });
    return call.status;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph)
{
    Call call;
    delete graph;
    return call.status;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable)
{
    return cudaGraphDestroy(executable);
}
