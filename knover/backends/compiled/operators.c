// Registers the operators with ONNX Runtime.
//
// Its Python package has no C headers, so the few parts of onnxruntime_c_api.h that are needed are declared here.
// That interface is a table of functions which only ever grows at its end, so a function is known by its position.
#include "operators.h"

#include <stdatomic.h>
#include <stdlib.h>

#define API_VERSION 17
#define EXPORTED __attribute__((visibility("default")))

typedef struct Status Status;  // NULL means success
static void *const *api;

#define CreateStatus ((Status * (*)(int, const char *)) api[0])
#define CreateCustomOpDomain ((Status * (*)(const char *, void **)) api[26])
#define CustomOpDomain_Add ((Status * (*)(void *, const void *)) api[27])
#define AddCustomOpDomain ((Status * (*)(void *, void *)) api[28])
#define GetTensorMutableData ((Status * (*)(void *, void **)) api[51])
#define GetDimensionsCount ((Status * (*)(void *, size_t *)) api[61])
#define GetDimensions ((Status * (*)(void *, int64_t *, size_t)) api[62])
#define GetTensorTypeAndShape ((Status * (*)(void *, void **)) api[65])
#define KernelInfoGetAttribute_float ((Status * (*)(const Node *, const char *, float *)) api[85])
#define KernelInfoGetAttribute_int64 ((Status * (*)(const Node *, const char *, int64_t *)) api[86])
#define KernelContext_GetInput ((Status * (*)(Call *, size_t, void **)) api[90])
#define KernelContext_GetOutput ((Status * (*)(Call *, size_t, const int64_t *, size_t, void **)) api[91])
#define ReleaseStatus ((void (*)(Status *))api[93])
#define ReleaseTensorTypeAndShapeInfo ((void (*)(void *))api[99])
#define KernelContext_ParallelFor ((Status * (*)(Call *, void (*)(void *, size_t), size_t, size_t, void *)) api[274])

enum { ORT_FAIL = 1, ORT_REQUIRED = 0, ORT_OPTIONAL = 1 };

static bool succeeds(Status *status) {
    if (status) ReleaseStatus(status);
    return !status;
}

int64_t int_attribute(const Node *node, const char *name) {
    int64_t value;
    return succeeds(KernelInfoGetAttribute_int64(node, name, &value)) ? value : 0;
}

float float_attribute(const Node *node, const char *name) {
    float value;
    return succeeds(KernelInfoGetAttribute_float(node, name, &value)) ? value : 0;
}

void *input(Call *call, size_t index, Shape *shape) {
    void *value = NULL, *data = NULL, *info;
    if (shape) *shape = (Shape){0};
    if (!succeeds(KernelContext_GetInput(call, index, &value)) || !value) return NULL;
    if (shape && succeeds(GetTensorTypeAndShape(value, &info))) {
        succeeds(GetDimensionsCount(info, &shape->rank));
        succeeds(GetDimensions(info, shape->sizes, 4));
        ReleaseTensorTypeAndShapeInfo(info);
    }
    succeeds(GetTensorMutableData(value, &data));
    return data;
}

float *output(Call *call, size_t index, Shape shape) {
    void *value = NULL, *data = NULL;
    if (succeeds(KernelContext_GetOutput(call, index, shape.sizes, shape.rank, &value)) && value) {
        succeeds(GetTensorMutableData(value, &data));
    }
    return data;
}

void *allocate(size_t bytes) { return aligned_alloc(64, (bytes / 64 + 1) * 64); }

// Threads

int num_threads = 1;

EXPORTED void knover_set_num_threads(int count) { num_threads = count; }

typedef struct {
    _Alignas(64) _Atomic int64_t next;  // on a cache line of its own
    int64_t end;
} Share;

typedef struct {
    Task *task;
    const void *work;
    Share *shares;
    int num_shares;
} Loop;

// A worker does its own share, and then helps with the others, because cores differ in speed.
static void work_on_shares(void *argument, size_t worker) {
    const Loop loop = *(Loop *)argument;
    for (int offset = 0; offset < loop.num_shares; offset++) {
        Share *share = &loop.shares[(worker + offset) % loop.num_shares];
        while (atomic_load_explicit(&share->next, memory_order_relaxed) < share->end) {
            int64_t index = atomic_fetch_add_explicit(&share->next, 1, memory_order_relaxed);
            if (index < share->end) loop.task(loop.work, index, worker);
        }
    }
}

void in_parallel(Call *call, Task *task, const void *work, int64_t count) {
    int workers = count < num_threads ? count : num_threads;
    if (workers <= 1) {
        for (int64_t index = 0; index < count; index++) task(work, index, 0);
        return;
    }
    Share shares[workers];
    for (int worker = 0; worker < workers; worker++) {
        atomic_init(&shares[worker].next, count * worker / workers);
        shares[worker].end = count * (worker + 1) / workers;
    }
    Loop loop = {task, work, shares, workers};
    if (!succeeds(KernelContext_ParallelFor(call, work_on_shares, workers, 0, &loop))) work_on_shares(&loop, 0);
}

// Registration

// OrtCustomOp as of API_VERSION, followed by the operator that it stands for.
typedef struct CustomOp {
    uint32_t version;
    void *CreateKernel;
    const char *(*GetName)(const struct CustomOp *);
    const char *(*GetExecutionProviderType)(const struct CustomOp *);
    int (*GetInputType)(const struct CustomOp *, size_t);
    size_t (*GetInputTypeCount)(const struct CustomOp *);
    int (*GetOutputType)(const struct CustomOp *, size_t);
    size_t (*GetOutputTypeCount)(const struct CustomOp *);
    void *KernelCompute;
    void (*KernelDestroy)(void *);
    int (*GetInputCharacteristic)(const struct CustomOp *, size_t);
    int (*GetOutputCharacteristic)(const struct CustomOp *, size_t);
    int (*GetInputMemoryType)(const struct CustomOp *, size_t);
    void *variadic_functions[4];
    Status *(*CreateKernelV2)(const struct CustomOp *, const void *, const Node *, void **);
    Status *(*KernelComputeV2)(void *, Call *);
    void *InferOutputShapeFn, *GetStartVersion, *GetEndVersion;
    void *in_later_versions[4];
    const Operator *operator;
} CustomOp;

typedef struct {
    const Operator *operator;
    int64_t settings[];
} Kernel;

static const char *get_name(const CustomOp *op) { return op->operator->name; }
static const char *get_provider(const CustomOp *op) { return "CPUExecutionProvider"; }
static int get_input_type(const CustomOp *op, size_t index) { return op->operator->input_types[index]; }
static size_t count_inputs(const CustomOp *op) { return op->operator->num_inputs; }
static int get_output_type(const CustomOp *op, size_t index) { return FLOAT; }
static size_t count_outputs(const CustomOp *op) { return op->operator->num_outputs; }
static int get_input_kind(const CustomOp *op, size_t index) { return index < 2 ? ORT_REQUIRED : ORT_OPTIONAL; }
static int get_output_kind(const CustomOp *op, size_t index) { return ORT_REQUIRED; }
static int get_memory_type(const CustomOp *op, size_t index) { return 0; }

static Status *create_kernel(const CustomOp *op, const void *same_api, const Node *node, void **result) {
    Kernel *kernel = *result = calloc(1, sizeof(Kernel) + op->operator->settings_size);
    if (!kernel) return CreateStatus(ORT_FAIL, NO_MEMORY);
    kernel->operator = op->operator;
    op->operator->read_settings(node, kernel->settings);
    return NULL;
}

static Status *compute(void *argument, Call *call) {
    const Kernel *kernel = argument;
    const char *problem = kernel->operator->run(kernel->settings, call);
    return problem ? CreateStatus(ORT_FAIL, problem) : NULL;
}

#define CUSTOM_OP(which)                                                                                          \
    {                                                                                                             \
        .version = API_VERSION, .GetName = get_name, .GetExecutionProviderType = get_provider,                    \
        .GetInputType = get_input_type, .GetInputTypeCount = count_inputs, .GetOutputType = get_output_type,      \
        .GetOutputTypeCount = count_outputs, .KernelDestroy = free, .GetInputCharacteristic = get_input_kind,     \
        .GetOutputCharacteristic = get_output_kind, .GetInputMemoryType = get_memory_type,                        \
        .CreateKernelV2 = create_kernel, .KernelComputeV2 = compute, .operator = &which,                          \
    }

static const CustomOp custom_ops[] = {
    CUSTOM_OP(linear_operator),
    CUSTOM_OP(lookup_operator),
    CUSTOM_OP(attention_operator),
};

typedef struct {
    void *const *(*GetApi)(uint32_t version);
} ApiBase;

// ONNX Runtime calls this for each session. The domain must outlive the sessions, so it is never released.
EXPORTED Status *RegisterCustomOps(void *session_options, const ApiBase *base) {
    api = base->GetApi(API_VERSION);
    void *domain;
    Status *status = CreateCustomOpDomain("knover", &domain);
    for (size_t index = 0; !status && index < sizeof custom_ops / sizeof *custom_ops; index++) {
        status = CustomOpDomain_Add(domain, &custom_ops[index]);
    }
    return status ? status : AddCustomOpDomain(session_options, domain);
}
