"""The cases of test_calling_context.py that run in a process of their own."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from cuda.bindings import driver

import opfuse
from opfuse.backends.cuda.driver.discovery import load_cupy
from opfuse.backends.cuda.driver.driver import checked
from tests.programs import trace

SCAN = trace(lambda ops, x: ops.add(ops.cumsum(x, axis=0), ops.constant(3, "i32")), "?xi32")
TOPK = trace(lambda ops, x: ops.topk(x, k=4), "1x200000xf32")
SAMPLE = trace(lambda ops, *operands: ops.sample(*operands), "1x200000xf32", "1xf32", "1xf32", "1xi32", "1xf32")
PRODUCTS = trace(lambda ops, x, w: ops.matmul(ops.matmul(x, w), w), "?x2048xf16", "2048x2048xf16")


def ok(outcome):
    return checked(outcome, "setting up")


def current():
    return int(ok(driver.cuCtxGetCurrent()))


def green_context(multiprocessors, flags=0):
    whole = ok(driver.cuDeviceGetDevResource(0, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    groups = ok(driver.cuDevSmResourceSplitByCount(1, whole, flags, multiprocessors))
    description = ok(driver.cuDevResourceGenerateDesc([groups[0]], 1))
    return ok(driver.cuGreenCtxCreate(description, 0, int(driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)))


def ordinary_context():
    has_parameters = "ctxCreateParams" in driver.cuCtxCreate.__doc__  # from CUDA 13
    ok(driver.cuCtxCreate(*[None] * has_parameters, 0, 0))
    return ok(driver.cuCtxPopCurrent())


def pushed_context(kind):
    cupy, program, host = load_cupy(), opfuse.compile(SCAN), np.ones(500_000, np.int32)
    expected = np.arange(4, 500_004)
    assert np.array_equal(program(host), expected)
    primary = current()
    context = ok(driver.cuCtxFromGreenCtx(green_context(16))) if kind == "green" else ordinary_context()
    ok(driver.cuCtxPushCurrent(context))
    pool = cupy.cuda.MemoryPool()  # the default one holds the primary context's memory
    for _ in range(2):
        with cupy.cuda.using_allocator(pool.malloc):
            x = cupy.empty(host.shape, host.dtype)
            ok(driver.cuMemsetD32(x.data.ptr, 1, x.size))
            out, found = program(x), np.empty_like(host)
        assert current() == int(context)
        ok(driver.cuCtxSynchronize())
        ok(driver.cuMemcpyDtoH(found.ctypes.data, out.data.ptr, found.nbytes))
        assert np.array_equal(found, expected)
        if kind == "green":
            np.testing.assert_array_equal(program(host), expected)
            assert current() == int(context)
    ok(driver.cuCtxPopCurrent())
    assert current() == primary and np.array_equal(program(host), expected)


def small_partition(multiprocessors, flags):
    import torch

    logits = torch.zeros(1, 200_000, device="cuda")
    logits[0, [150_000, 7, 99_999, 60_000]] = torch.tensor([90.0, 3, 2, 1], device="cuda")
    ones = torch.ones(3_000_000, dtype=torch.int32, device="cuda")
    x, w = torch.ones(512, 2048, device="cuda").half(), 2 * torch.eye(2048, device="cuda").half()
    topk, sample, scan, products = (opfuse.compile(text, graph=True) for text in (TOPK, SAMPLE, SCAN, PRODUCTS))

    def check():
        for _ in range(3):
            assert topk(logits)[1].tolist() == [[150_000, 7, 99_999, 60_000]]
            assert sample(logits, [0.5], [1.0], [50], [0.9]).tolist() == [150_000]
            assert scan(ones)[-1].item() == 3_000_003
            assert products(x, w).cpu().eq(4).all()

    check()
    torch.cuda.synchronize()
    green, primary = green_context(int(multiprocessors), int(flags)), current()
    stream = ok(driver.cuGreenCtxStreamCreate(green, int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING), 0))
    with torch.cuda.stream(torch.cuda.ExternalStream(int(stream))):
        check()
    assert current() == primary
    ok(driver.cuCtxPushCurrent(ok(driver.cuCtxFromGreenCtx(green))))
    check()
    ok(driver.cuCtxPopCurrent())
    check()


def threads():
    import torch

    program, w = opfuse.compile(PRODUCTS), 2 * torch.eye(2048, device="cuda").half()

    def work(number):
        x = torch.full((16, 2048), number, dtype=torch.float16, device="cuda")
        results = [program(x, w) for _ in range(50)]
        return all(each.eq(4 * number).all().item() for each in results)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(1, 5)))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
