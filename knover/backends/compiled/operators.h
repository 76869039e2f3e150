// What an operator needs from ONNX Runtime: its attributes, its tensors and threads.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct Node Node;  // ONNX Runtime's OrtKernelInfo
typedef struct Call Call;  // and its OrtKernelContext

// ONNX's numbers for the types of tensors.
enum Type { FLOAT = 1, UINT8 = 2, INT64 = 7, BOOL = 9 };

typedef struct {
    const char *name;
    size_t num_inputs, num_outputs;
    const enum Type *input_types;  // the outputs are float32
    size_t settings_size;
    void (*read_settings)(const Node *node, void *settings);
    const char *(*run)(const void *settings, Call *call);  // returns NULL, or what went wrong
} Operator;

extern const Operator linear_operator, lookup_operator, attention_operator;

typedef struct {
    size_t rank;
    int64_t sizes[4];
} Shape;

// An attribute that the node lacks is 0.
int64_t int_attribute(const Node *node, const char *name);
float float_attribute(const Node *node, const char *name);

// NULL if the node leaves this input out. `shape` may be NULL.
void *input(Call *call, size_t index, Shape *shape);
// NULL if there is no memory for it.
float *output(Call *call, size_t index, Shape shape);
// Aligned for vectors. NULL if there is no memory; release it with free.
void *allocate(size_t bytes);
#define NO_MEMORY "Failed to allocate memory."

extern int num_threads;
// `worker` is below num_threads, and no two tasks with the same one run at once.
typedef void Task(const void *work, int64_t index, int worker);
// Runs tasks 0 to count - 1 on the session's threads. Each thread gets consecutive ones, as far as possible.
void in_parallel(Call *call, Task *task, const void *work, int64_t count);
