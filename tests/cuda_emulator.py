"""Run CUDA kernels without a GPU: their LLVM IR is compiled for the host, one thread at a time.

This exercises everything in `costtogo.frontend.jit.cuda` but the driver, and numba-cuda-mlir up to
the IR that it gives to NVIDIA's compiler. It shows nothing about concurrency.
"""

import ctypes
import re

import llvmlite.binding as llvm
import numpy as np

from costtogo.errors import SizeLimitError

_RUNTIME = """
@thread = global [4 x i32] zeroinitializer
@jump_buffer = global [128 x i64] zeroinitializer, align 16
declare i32 @_setjmp(ptr) returns_twice
declare void @_longjmp(ptr, i32)

define void @exit_thread() {{
  call void @_longjmp(ptr @jump_buffer, i32 1)
  unreachable
}}
define void @run_thread(ptr %words) noinline {{
  %status = call i32 @_setjmp(ptr @jump_buffer)
  %is_start = icmp eq i32 %status, 0
  br i1 %is_start, label %run, label %end
run:
{loads}
  call void @{symbol}({arguments})
  br label %end
end:
  ret void
}}
define void @run_grid(ptr %words, i32 %block_count, i32 %block_size) {{
entry:
  %count = mul i32 %block_count, %block_size
  store i32 %block_size, ptr getelementptr (i32, ptr @thread, i64 2)
  store i32 %block_count, ptr getelementptr (i32, ptr @thread, i64 3)
  br label %loop
loop:
  %index = phi i32 [0, %entry], [%next, %loop]
  %thread = urem i32 %index, %block_size
  %block = udiv i32 %index, %block_size
  store i32 %thread, ptr @thread
  store i32 %block, ptr getelementptr (i32, ptr @thread, i64 1)
  call void @run_thread(ptr %words)
  %next = add i32 %index, 1
  %is_done = icmp eq i32 %next, %count
  br i1 %is_done, label %end, label %loop
end:
  ret void
}}
"""
_REGISTERS = ["tid", "ctaid", "ntid", "nctaid"]
# The bodies of the libdevice functions that the C library does not have under the same name.
_LIBDEVICE = {
    "dmul_rn": "%r = fmul double %0, %1",
    "mul64hi": "%a = sext i64 %0 to i128 %b = sext i64 %1 to i128 %p = mul i128 %a, %b "
    "%h = ashr i128 %p, 64 %r = trunc i128 %h to i64",
    "popcll": "%c = call i64 @llvm.ctpop.i64(i64 %0) %r = trunc i64 %c to i32",
    "isnand": "%c = fcmp uno double %0, %0 %r = zext i1 %c to i32",
    "isinfd": "%c = call i1 @llvm.is.fpclass.f64(double %0, i32 516) %r = zext i1 %c to i32",
    "isfinited": "%c = call i1 @llvm.is.fpclass.f64(double %0, i32 504) %r = zext i1 %c to i32",
}


def compile_ir(kernel, capability):
    """Stands for `compile_cubin`. It also compiles the kernel to machine code for the GPU."""
    from numba_cuda_mlir import mlir_optimization

    from costtogo.frontend.jit.cuda.compiler import compile_kernel

    result = compile_kernel(kernel, capability)
    assert result.func_name.encode() in result.cubin
    return result.func_name, mlir_optimization.get_llvmir(result.cres).encode()


def _adapt_to_host(symbol, text):
    def define_function(match):
        result, name, parameters = match.groups()
        if (body := _LIBDEVICE.get(name)) is None:
            return match[0]
        return f"define {result} @{name}({parameters}) {{ {body} ret {result} %r }}"

    def load_register(match):
        return f"load i32, ptr getelementptr (i32, ptr @thread, i64 {_REGISTERS.index(match[1])})"

    text = re.sub(r"(?m)^(target |@llvm.used|!nvvm).*|ptx_kernel ", "", text)
    text = re.sub(r'call void asm [a-z ]*"exit;".*', "call void @exit_thread()", text)
    text = re.sub(r"(?m)^declare (\w+) @__nv_(\w+)\((.*?)\).*", define_function, text)
    text = re.sub(r'call i32 asm "mov.u32 \$0, %(\w+).x;".*', load_register, text)
    text = text.replace("@__nv_", "@")
    types = re.search(rf"define void @{symbol}\((.*?)\)", text)[1].split(", ")
    loads = "\n".join(
        f"%p{i} = getelementptr i64, ptr %words, i64 {i} %w{i} = load {type_}, ptr %p{i}"
        for i, type_ in enumerate(types)
    )
    arguments = ", ".join(f"{type_} %w{i}" for i, type_ in enumerate(types))
    return text + _RUNTIME.format(symbol=symbol, loads=loads, arguments=arguments)


class EmulatedDriver:
    """Stands for `Driver`. New memory is filled with a pattern, and every access is checked."""

    name, capability, multiprocessor_count = "emulated GPU", (9, 0), 1
    total_bytes = 2**30

    def __init__(self, ordinal):
        self._allocations = {}

    def get_memory_status(self):
        used_bytes = sum(memory.size for memory in [*self._allocations.values()])
        return self.total_bytes - used_bytes, self.total_bytes

    def allocate_memory(self, byte_count):
        if byte_count > self.get_memory_status()[0]:
            raise SizeLimitError("The GPU is out of memory.")
        memory = np.full(byte_count, 0xA5, np.uint8)
        self._allocations[memory.ctypes.data] = memory
        return memory.ctypes.data

    def free_memory(self, address):
        del self._allocations[address]

    def _get_bytes(self, address, byte_count):
        start = max(start for start in [*self._allocations] if start <= address)
        memory = self._allocations[start][address - start :][:byte_count]
        assert memory.size == byte_count
        return memory

    def clear_memory(self, address, byte_count):
        self._get_bytes(address, byte_count)[:] = 0

    def copy_to_device(self, address, source):
        self._get_bytes(address, source.nbytes)[:] = source.reshape(-1).view(np.uint8)

    def copy_to_host(self, destination, address):
        destination.reshape(-1).view(np.uint8)[:] = self._get_bytes(address, destination.nbytes)

    def load_kernel(self, symbol, text):
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        module = llvm.parse_assembly(_adapt_to_host(symbol, text.decode()))
        module.triple = llvm.get_process_triple()
        machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        return engine

    def launch_kernel(self, engine, block_count, block_size, words):
        function_type = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32)
        run_grid = function_type(engine.get_function_address("run_grid"))
        run_grid(words.ctypes.data, block_count, block_size)
