/* Stands where a profiler does: NVTX loads it from $NVTX_INJECTION64_PATH. It logs to stderr. */
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>

static int push(const char *name)
{
    return fprintf(stderr, "push %s\n", name);
}

static int pop(void)
{
    return fprintf(stderr, "pop\n");
}

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t table_get);

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t table_get)
{
    const NvtxExportTableCallbacks *callbacks = table_get(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable table;
    unsigned size;
    if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size))
        return 0;
    *table[NVTX_CBID_CORE_RangePushA] = (NvtxFunctionPointer)push;
    *table[NVTX_CBID_CORE_RangePop] = (NvtxFunctionPointer)pop;
    return 1;
}
