"""Each private name of a dependency's that we rely on. If one has gone, this says which."""

import functools
import importlib
import inspect
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from nbdist.group import cuda_internals, torch_internals
from nbdist.group.transports.base import FOREVER
from nbdist.group.transports.nccl_communicator import ENVIRONMENT

NAMES = {
    "torch.distributed.distributed_c10d": """_new_process_group_helper _register_process_group
        _unregister_process_group _resolve_process_group _update_default_pg _get_default_timeout
        _set_pg_timeout _world._default_pg ProcessGroup.boxed Work.boxed Work.unbox
        _find_pg_by_ranks_and_tag _check_p2p_op_list _abort_process_group _world.pg_map
        _world.pg_names _world.pg_backend_config _world.pg_group_ranks _world.pg_to_tag
        _world.tags_to_pg _world.pg_coalesce_state _world.group_count
        ProcessGroup._register_backend ProcessGroup._set_default_backend
        ProcessGroup._start_coalescing ProcessGroup._end_coalescing ProcessGroup._device_types
        ProcessGroupGloo._Options._devices ProcessGroupGloo._Options._threads""",
    "torch": """_C._dynamo.eval_frame.set_code_exec_strategy _C._dynamo.eval_frame._FrameAction
        _C._dynamo.eval_frame._FrameExecStrategy _C._current_graph_task_id
        _C._current_autograd_node _C.Future.wait _C.DisableTorchFunctionSubclass
        _C._collect_all amp.GradScaler._maybe_opt_step Tensor._backward_hooks Tensor._version
        autograd._engine_run_backward _tensor_str._str
        Tensor.__dlpack_c_exchange_api__ _C._len_torch_dispatch_stack _C._DisableTorchDispatch
        _C._is_torch_function_mode_enabled _C._AutoDispatchBelowAutograd
        _C._dispatch_get_all_op_names _C._autograd._enable_record_function
        _C._autograd._record_function_with_args_enter autograd.profiler._is_profiler_enabled
        autograd.profiler._disable_profiler ops.profiler._call_end_callbacks_on_jit_fut
        Tensor._make_subclass Tensor._indices Tensor._values
        _C._distributed_c10d._register_work autograd.Variable._execution_engine.queue_callback""",
    "torch.distributed.tensor._redistribute": """_gen_transform_infos.cache_clear
        clear_redistribute_planner_cache""",
    "torch.distributed.tensor.debug": "_clear_sharding_prop_cache",
    "torch.distributed.tensor._utils": "compute_local_shape_and_global_offset",
    "torch._dynamo.utils": "unpatched_nn_module_call",
    "torch._dynamo.variables.nn_module": "unpatched_nn_module_call",
    "torch.nn.parallel": """DistributedDataParallel._ddp_init_helper
        DistributedDataParallel._remove_autograd_hooks
        DistributedDataParallel._pre_forward DistributedDataParallel._post_forward
        DistributedDataParallel._check_reducer_finalized
        DistributedDataParallel._register_builtin_comm_hook
        DistributedDataParallel._match_all_reduce_for_bwd_pass""",
    "torch.distributed.fsdp._fully_shard._fsdp_state": """FSDPState.init FSDPState._lazy_init
        FSDPState._post_forward""",
    "ipyparallel.engine.app": """Kernel._publish_status Kernel.pre_handler_hook
        Kernel.post_handler_hook IPEngine.init_signal IPEngine.redirect_output
        IPEngine.init_crash_handler IPEngine.register IPEngine.complete_registration
        IPEngine.init_connector IPEngine.start_heartbeat""",
    "ipyparallel.cluster.launcher": "MPILauncher._start_waiting MPILauncher._popen_process",
    "cloudpickle.cloudpickle": """_should_pickle_by_reference _class_setstate _make_function
        _function_setstate _get_or_create_tracker_id _DYNAMIC_CLASS_TRACKER_BY_ID _code_reduce""",
    "concurrent.futures.thread": "_worker",
    "ipywidgets.widgets.widget": "_put_buffers",
}


@pytest.mark.parametrize(
    ("module", "name"),
    [(module, name) for module, names in NAMES.items() for name in names.split()],
)
def test_the_name_exists(module, name):
    *path, last = name.split(".")
    owner = functools.reduce(getattr, path, importlib.import_module(module))
    assert hasattr(owner, last)


def test_the_arguments_that_we_read_by_name():
    parameters = inspect.signature(dist.distributed_c10d._new_process_group_helper).parameters
    read = {"backend", "group_name", "global_ranks_in_group", "pg_tag", "timeout", "group_desc"}
    assert {*read, "backend_options", "device_id"} <= parameters.keys()


@pytest.mark.parametrize("name", torch_internals._NAMES_BEFORE_2_13)
def test_a_stock_method_has_one_of_its_names(name):
    assert callable(torch_internals.stock_method(dist.ProcessGroup, name))


@pytest.mark.gpu
@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs torch's CUDA build, but no GPU")
def test_nccls_names():
    backend = dist.ProcessGroupNCCL
    for name in ("abort", "eager_connect_single_device", "get_error"):
        assert callable(getattr(backend, name))
    streams = "_cuda_getCurrentRawStream", "_cuda_isCurrentStreamCapturing", "_cuda_getDevice"
    for name in (*cuda_internals.SYNCHRONIZERS, "_cuda_emptyCache", "_cuda_memoryStats", *streams):
        assert callable(getattr(torch._C, name))
    options = backend.Options()
    options.config.blocking, options._timeout = 1, FOREVER
    assert (options.config.blocking, options._timeout) == (1, FOREVER)
    library = (Path(torch.__file__).parent / "lib" / "libtorch_cuda.so").read_bytes()
    assert [name for name in ENVIRONMENT if name.encode() not in library] == []
