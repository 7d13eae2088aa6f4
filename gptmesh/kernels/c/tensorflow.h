// The part of TensorFlow's stable C API that the kernels use.
//
// It is declared here and looked up at run time. So building needs no TensorFlow, one build serves
// all of its versions, and its symbols stay out of the global namespace.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct TF_Status TF_Status;
typedef struct TF_Tensor TF_Tensor;
typedef struct TF_OpDefinitionBuilder TF_OpDefinitionBuilder;
typedef struct TF_KernelBuilder TF_KernelBuilder;
typedef struct TF_OpKernelConstruction TF_OpKernelConstruction;
typedef struct TF_OpKernelContext TF_OpKernelContext;
typedef struct TF_ShapeInferenceContext TF_ShapeInferenceContext;

enum { TF_OK = 0, TF_INVALID_ARGUMENT = 3, TF_RESOURCE_EXHAUSTED = 8 };
enum { TF_FLOAT = 1, TF_INT32 = 3, TF_UINT8 = 4, TF_INT64 = 9, TF_BOOL = 10 };
enum { TF_BFLOAT16 = 14, TF_RESOURCE = 20 };

typedef void (*ShapeFunction)(TF_ShapeInferenceContext *, TF_Status *);
typedef void *(*CreateFunction)(TF_OpKernelConstruction *);
typedef void (*ComputeFunction)(void *, TF_OpKernelContext *);
typedef void (*DeleteFunction)(void *);
typedef void (*CopyFunction)(TF_OpKernelContext *, TF_Tensor *, TF_Tensor *);

// Each entry is a result, a name without "TF_", and parameters.
// clang-format off
#define TENSORFLOW_FUNCTIONS(X)                                                                    \
    X(TF_Status *, NewStatus, void)                                                                \
    X(void, DeleteStatus, TF_Status *)                                                             \
    X(void, SetStatus, TF_Status *, int, const char *)                                             \
    X(int, GetCode, const TF_Status *)                                                             \
    X(void, DeleteTensor, TF_Tensor *)                                                             \
    X(int, TensorType, const TF_Tensor *)                                                          \
    X(int, NumDims, const TF_Tensor *)                                                             \
    X(int64_t, Dim, const TF_Tensor *, int)                                                        \
    X(size_t, TensorByteSize, const TF_Tensor *)                                                   \
    X(void *, TensorData, const TF_Tensor *)                                                       \
    X(TF_OpDefinitionBuilder *, NewOpDefinitionBuilder, const char *)                              \
    X(void, OpDefinitionBuilderAddAttr, TF_OpDefinitionBuilder *, const char *)                    \
    X(void, OpDefinitionBuilderAddInput, TF_OpDefinitionBuilder *, const char *)                   \
    X(void, OpDefinitionBuilderAddOutput, TF_OpDefinitionBuilder *, const char *)                  \
    X(void, OpDefinitionBuilderSetShapeInferenceFunction, TF_OpDefinitionBuilder *, ShapeFunction) \
    X(void, RegisterOpDefinition, TF_OpDefinitionBuilder *, TF_Status *)                           \
    X(void, ShapeInferenceContextSetUnknownShape, TF_ShapeInferenceContext *, TF_Status *)         \
    X(TF_KernelBuilder *, NewKernelBuilder, const char *, const char *, CreateFunction,            \
      ComputeFunction, DeleteFunction)                                                             \
    X(void, RegisterKernelBuilder, const char *, TF_KernelBuilder *, TF_Status *)                  \
    X(void, OpKernelConstruction_GetAttrSize, TF_OpKernelConstruction *, const char *, int32_t *,  \
      int32_t *, TF_Status *)                                                                      \
    X(void, OpKernelConstruction_GetAttrString, TF_OpKernelConstruction *, const char *, char *,   \
      size_t, TF_Status *)                                                                         \
    X(void, OpKernelConstruction_GetAttrInt64List, TF_OpKernelConstruction *, const char *,        \
      int64_t *, int, TF_Status *)                                                                 \
    X(void, OpKernelConstruction_Failure, TF_OpKernelConstruction *, TF_Status *)                  \
    X(void, OpKernelContext_Failure, TF_OpKernelContext *, TF_Status *)                            \
    X(void, GetInput, TF_OpKernelContext *, int, TF_Tensor **, TF_Status *)                        \
    X(void, GetInputTensorFromVariable, TF_OpKernelContext *, int, bool, bool, bool, CopyFunction, \
      TF_Tensor **, TF_Status *)                                                                   \
    X(TF_Tensor *, ForwardInputOrAllocateOutput, TF_OpKernelContext *, const int *, int, int,      \
      const int64_t *, int, int *, TF_Status *)
// clang-format on

typedef struct {
// NOLINTNEXTLINE(bugprone-macro-parentheses): a type cannot stand in parentheses.
#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
    TENSORFLOW_FUNCTIONS(DECLARE)
#undef DECLARE
} TensorFlow;
