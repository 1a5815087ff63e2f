// NCCL's entry points: a model of when they block, and of what they leave behind.
#include <fcntl.h>
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <random>
#include <utility>

#include "core/arithmetic.h"
#include "links.h"

using namespace simulator;

struct ncclComm {
  Links links;
  const int rank, size, device;
  const bool blocking;
  std::vector<void*> memory;
  int proxy_pool = -1;  // A file in /dev/shm.
  std::atomic<ncclResult_t> state{ncclSuccess};
  std::atomic<bool> freed{false}, revoked{false};
  std::atomic<int> callers{0};  // The application's threads that are inside a call.
  std::mutex working;           // Held by the host's part of a call.
  std::set<std::pair<int, Channel>> connected;
  Mark last_kernel;
  std::shared_ptr<int> graphs = std::make_shared<int>();  // Each captured kernel has a copy.
  std::map<int, std::function<const char*()>> factors;    // Of premultiplied sums.
};

namespace {

// A communicator takes this much for itself, and again for each algorithm and link that it
// connects.
constexpr size_t kBufferBytes = 4 << 20;
constexpr size_t kProxyPoolBytes = 34'000'000;
constexpr size_t kTreeBytes = 64 << 10;  // Smaller all-reduces take another algorithm.

// One communicator's part of a group of calls.
struct Plan {
  Stream* stream = nullptr;
  std::vector<Piece> sends, receives, outputs;
  std::vector<std::function<bool()>> collectives;
  std::set<std::pair<int, Channel>> connections;
  std::function<ncclResult_t()> life_cycle;
  std::string bad_pointer;  // Only its kernel finds out.
};

std::atomic<int> communicators{0};
thread_local int depth = 0;
thread_local std::map<ncclComm*, Plan> group;
thread_local std::string last_error;

ncclResult_t refuse(ncclResult_t result, const std::string& why) {
  return last_error = why, result;
}

// A communicator is never really freed, so that this can be told.
ncclComm& live(ncclComm_t comm) {
  if (comm->freed) fatal("a communicator was used after it was freed");
  return *comm;
}

bool connects_at_first_use() { return setting("NCCL_RUNTIME_CONNECT", 1); }

ncclResult_t allocate_buffer(ncclComm& comm) {
  void* buffer = allocate(comm.device, kBufferBytes);
  if (!buffer) return refuse(ncclUnhandledCudaError, "Cuda failure 'out of memory'");
  return comm.memory.push_back(buffer), ncclSuccess;
}

ncclResult_t connect_network_proxy(ncclComm& comm) {
  if (comm.proxy_pool >= 0) return ncclSuccess;
  comm.proxy_pool = open("/dev/shm", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
  if (!posix_fallocate(comm.proxy_pool, 0, kProxyPoolBytes)) return ncclSuccess;
  return refuse(ncclSystemError, "Error while creating shared memory segment in /dev/shm");
}

ncclResult_t connect(ncclComm& comm, const std::set<std::pair<int, Channel>>& connections) {
  const Blocked blocked("connecting");
  for (const auto& [peer, channel] : connections) {
    if (!comm.connected.insert({peer, channel}).second) continue;
    if (peer == comm.rank || channel == kReceiving) {
      if (const ncclResult_t failure = allocate_buffer(comm)) return failure;
    }
    if (comm.links.is_on_another_host(peer)) {
      if (const ncclResult_t failure = connect_network_proxy(comm)) return failure;
    }
    comm.links.post(peer, channel);
  }
  for (const auto& [peer, channel] : connections) {
    const Channel theirs = channel == kSending     ? kReceiving
                           : channel == kReceiving ? kSending
                                                   : channel;
    if (!comm.links.meet(peer, theirs)) return refuse(ncclRemoteError, "Connecting failed");
  }
  return ncclSuccess;
}

void add_algorithm(const ncclComm& comm, Plan& plan, Channel algorithm) {
  for (int peer = 0; peer < comm.size; ++peer) plan.connections.insert({peer, algorithm});
}

ncclResult_t launch(ncclComm& comm, const Plan& plan) {
  if (plan.life_cycle) return plan.life_cycle();
  const std::lock_guard lock(comm.working);
  if (const ncclResult_t failure = connect(comm, plan.connections)) return failure;
  Stream& stream = *plan.stream;
  if (!stream.capture) stream.follow(comm.last_kernel);
  stream.launch([&comm, plan, held = stream.capture ? comm.graphs : nullptr] {
    const Blocked blocked("an NCCL kernel");
    if (!plan.bad_pointer.empty()) throw std::out_of_range(plan.bad_pointer);
    bool whole = true;
    for (const auto& collective : plan.collectives) whole &= collective();
    if (comm.links.exchange(kTransfers, plan.sends, plan.receives) && whole) return;
    for (const Piece& output : plan.outputs) memset(output.data, kGarbage, output.bytes);
  });
  if (!stream.capture) comm.last_kernel = stream.end();
  return ncclSuccess;
}

// Adds a call to this thread's group, which is the call alone unless one is open.
template <class Describe>
ncclResult_t enqueue(ncclComm_t handle, cudaStream_t on, Describe describe) {
  ncclComm& comm = live(handle);
  if (comm.state == ncclInProgress) return refuse(ncclInvalidArgument, "It is still in progress");
  if (comm.revoked) return refuse(ncclInvalidUsage, "The communicator was revoked");
  Stream& stream = Stream::of(on);
  if (stream.device != comm.device) return refuse(ncclInvalidUsage, "Another device's stream");
  ncclGroupStart();
  try {
    Plan& plan = group[&comm];
    if (plan.stream && plan.stream != &stream) fatal("a group on two streams is not written");
    plan.stream = &stream;
    describe(comm, plan);
  } catch (const std::out_of_range& error) {
    group[&comm].bad_pointer = error.what();
  } catch (const std::invalid_argument& error) {
    group.erase(&comm);
    ncclGroupEnd();
    return refuse(ncclInvalidArgument, error.what());
  }
  return ncclGroupEnd();
}

size_t width(ncclDataType_t type) {
  constexpr size_t kWidths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return kWidths[type];
}

void transfer(ncclComm& comm, Plan& plan, Channel way, int peer, const void* data, size_t bytes) {
  if (peer < 0 || peer >= comm.size) throw std::invalid_argument("there is no such peer");
  const Piece piece{peer, on_host(data, bytes, comm.device), bytes};
  (way == kSending ? plan.sends : plan.receives).push_back(piece);
  if (way == kReceiving) plan.outputs.push_back(piece);
  if (peer != comm.rank) plan.connections.insert({peer, way});
}

// `parts` holds `number` operands of `bytes` each.
void reduce(ncclDataType_t type, nbdist::Op op, char* to, const char* parts, int number,
            size_t bytes) {
  using D = nbdist::Dtype;
  constexpr D kTypes[] = {D::int8,   D::uint8,   D::int32,   D::uint32,  D::int64,
                          D::uint64, D::float16, D::float32, D::float64, D::bfloat16};
  if (type >= std::size(kTypes)) fatal("reductions of float8 are not written");
  nbdist::visit({kTypes[type], op}, [&](auto reducer) {
    using T = typename decltype(reducer)::Element;
    const T* from = reinterpret_cast<const T*>(parts);
    for (size_t i = 0, count = bytes / sizeof(T); i < count; ++i) {
      auto total = reducer.start(from[i]);
      for (int part = 1; part < number; ++part) total = reducer.add(total, from[part * count + i]);
      reinterpret_cast<T*>(to)[i] = reducer.finish(total, number);
    }
  });
}

constexpr int kEveryone = -1, kScattered = -2;

ncclResult_t reduction(const void* input, void* output, size_t count, ncclDataType_t type,
                       ncclRedOp_t op, int root, ncclComm_t handle, cudaStream_t stream) {
  return enqueue(handle, stream, [&](ncclComm& comm, Plan& plan) {
    using O = nbdist::Op;
    constexpr O kOps[] = {O::sum, O::product, O::max, O::min, O::avg};
    const size_t bytes = count * width(type),
                 whole = root == kScattered ? bytes * comm.size : bytes;
    if (!bytes) return;
    const bool gets = root < 0 || root == comm.rank;
    const char* from = on_host(input, whole, comm.device);
    char* to = gets ? on_host(output, bytes, comm.device) : nullptr;
    if (op >= ncclNumOps && !comm.factors.count(op)) throw std::invalid_argument("no such op");
    const auto factor = op < ncclNumOps ? nullptr : comm.factors.at(op);
    if (gets) plan.outputs.push_back({0, to, bytes});
    add_algorithm(comm, plan, root == kEveryone && bytes < kTreeBytes ? kTree : kRing);
    plan.collectives.push_back([=, &comm] {
      std::string own(from, whole), parts(gets * bytes * comm.size, 0);
      if (factor) {
        while (own.size() < 2 * whole) own.append(factor(), width(type));
        reduce(type, O::product, own.data(), own.data(), 2, whole);
      }
      std::vector<Piece> sends, receives;
      for (int peer = 0; peer < comm.size; ++peer) {
        if (root < 0 || root == peer)
          sends.push_back({peer, &own[root == kScattered ? peer * bytes : 0], bytes});
        if (gets) receives.push_back({peer, &parts[peer * bytes], bytes});
      }
      if (!comm.links.exchange(kCollectives, sends, receives)) return false;
      if (gets) reduce(type, factor ? O::sum : kOps[op], to, parts.data(), comm.size, bytes);
      return true;
    });
  });
}

// A broadcast from `root`, or an all-gather, which is one from everyone.
ncclResult_t spread(const void* input, void* output, size_t bytes, int root, ncclComm_t handle,
                    cudaStream_t stream) {
  return enqueue(handle, stream, [&](ncclComm& comm, Plan& plan) {
    if (!bytes) return;
    char* to = on_host(output, root < 0 ? bytes * comm.size : bytes, comm.device);
    std::vector<Piece> sends, receives;
    for (int peer = 0; peer < comm.size; ++peer) {
      if (root < 0 || root == comm.rank)
        sends.push_back({peer, on_host(input, bytes, comm.device), bytes});
      if (root < 0 || root == peer)
        receives.push_back({peer, to + (root < 0) * peer * bytes, bytes});
    }
    if (root != comm.rank)
      plan.outputs.insert(plan.outputs.end(), receives.begin(), receives.end());
    add_algorithm(comm, plan, kRing);
    plan.collectives.push_back(
        [=, &comm] { return comm.links.exchange(kCollectives, sends, receives); });
  });
}

ncclResult_t initialise(ncclComm& comm) {
  const Blocked blocked("ncclCommInitRank");
  const std::lock_guard lock(comm.working);
  const std::string host = (getenv("NCCL_HOSTID") ?: "") + std::string("/");
  const std::string own = host + std::to_string(visible_gpus().at(comm.device));
  const bool may_share = NCCL_VERSION_CODE >= 23000 && setting("NCCL_MULTI_RANK_GPU_ENABLE", 0);
  if (!comm.links.connect()) return refuse(ncclRemoteError, "Connecting failed");
  for (int peer = 0; peer < comm.size; ++peer) comm.links.post(peer, kHello, &own[0], own.size());
  std::set<std::string> places;
  for (int peer = 0; peer < comm.size; ++peer) {
    std::string place;
    if (!comm.links.meet(peer, kHello, &place)) return refuse(ncclRemoteError, "Connecting failed");
    if (!places.insert(place).second && !may_share)
      return refuse(ncclInvalidUsage, "Multiple Ranks are using the same GPU");
    if (place.rfind(host, 0) != 0) comm.links.put_on_another_host(peer);
  }
  if (const ncclResult_t failure = allocate_buffer(comm)) return failure;
  if (connects_at_first_use()) return ncclSuccess;
  Plan everything;
  for (const Channel algorithm : {kRing, kTree}) add_algorithm(comm, everything, algorithm);
  return connect(comm, everything.connections) ?: connect_network_proxy(comm);
}

ncclResult_t finalise(ncclComm& comm) {
  comm.last_kernel.wait();
  comm.links.flush();
  return ncclSuccess;
}

ncclResult_t reclaim(ncclComm& comm) {
  const std::lock_guard lock(comm.working);
  {
    const Blocked blocked("reclaiming a communicator");
    comm.last_kernel.wait();
    while (comm.graphs.use_count() > 1) usleep(1000);
  }
  comm.links.flush();
  comm.links.close();
  close(std::exchange(comm.proxy_pool, -1));
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  cudaSetDevice(comm.device);
  for (void* buffer : comm.memory) cudaFree(buffer);
  cudaThreadExchangeStreamCaptureMode(&mode);
  comm.freed = true, --communicators;
  return ncclSuccess;
}

ncclResult_t in_group(ncclComm& comm, ncclResult_t (*step)(ncclComm&)) {
  ncclGroupStart();
  group[&comm].life_cycle = [&comm, step] { return step(comm); };
  return ncclGroupEnd();
}

}  // namespace

extern "C" {

int simulator_communicators() { return communicators; }

ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t) { return "simulated NCCL failed"; }
const char* ncclGetLastError(ncclComm_t) { return last_error.c_str(); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "simulated-nccl/%08x%08x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() { return ++depth, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (!depth) return refuse(ncclInvalidUsage, "ncclGroupEnd: not in a group call");
  if (--depth) return ncclSuccess;
  ncclResult_t result = ncclSuccess;
  for (auto& [comm, plan] : std::exchange(group, {})) {
    if (comm->blocking || comm->links.aborted()) {
      comm->callers += !plan.life_cycle;
      if (const ncclResult_t failure = launch(*comm, plan)) result = failure;
      comm->callers -= !plan.life_cycle;
    } else {
      comm->state = result = ncclInProgress;
      std::thread([comm = comm, plan = plan] { comm->state = launch(*comm, plan); }).detach();
    }
  }
  return result;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  *comm =
      new ncclComm{{id.internal, rank, size}, rank, size, current_device(), config->blocking != 0};
  ++communicators;
  return in_group(**comm, initialise);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  if (!comm) return refuse(ncclInvalidArgument, "The communicator is NULL");
  return *state = live(comm).state, ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  return *size = live(comm).size, ncclSuccess;
}
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return *rank = live(comm).rank, ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  if (live(comm).callers) fatal("a communicator was aborted under a thread that is using it");
  comm->links.abort();
  return in_group(*comm, reclaim);
}

#ifdef NCCL_REVOKE_DEFAULT
ncclResult_t ncclCommRevoke(ncclComm_t comm, int) {
  if (live(comm).revoked.exchange(true)) return ncclInvalidArgument;
  comm->links.abort();
  return in_group(*comm, [](ncclComm& comm) {
    const std::lock_guard lock(comm.working);
    return finalise(comm);
  });
}
#endif

ncclResult_t ncclCommFinalize(ncclComm_t comm) { return in_group(live(comm), finalise); }

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return reclaim(live(comm)); }

// Registering a buffer only ever changes speed.
ncclResult_t ncclCommRegister(ncclComm_t comm, void* buffer, size_t, void** handle) {
  return live(comm), *handle = buffer, ncclSuccess;
}
ncclResult_t ncclCommDeregister(ncclComm_t comm, void*) { return live(comm), ncclSuccess; }

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t where, ncclComm_t handle) {
  ncclComm& comm = live(handle);
  *op = ncclRedOp_t(comm.factors.empty() ? int(ncclNumOps) : comm.factors.rbegin()->first + 1);
  if (where == ncclScalarDevice) {
    comm.factors[*op] = [at = on_host(scalar, width(type), comm.device)] { return at; };
  } else {
    comm.factors[*op] = [copy = std::string((char*)scalar, width(type))] { return copy.data(); };
  }
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  return live(comm).factors.erase(op) ? ncclSuccess : ncclInvalidArgument;
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return reduction(input, output, count, type, op, kEveryone, comm, stream);
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return reduction(input, output, count, type, op, root, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return reduction(input, output, count, type, op, kScattered, comm, stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return spread(input, output, count * width(type), kEveryone, comm, stream);
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return spread(input, output, count * width(type), root, comm, stream);
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  return enqueue(handle, stream, [&](ncclComm& comm, Plan& plan) {
    transfer(comm, plan, kSending, peer, data, count * width(type));
  });
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  return enqueue(handle, stream, [&](ncclComm& comm, Plan& plan) {
    transfer(comm, plan, kReceiving, peer, data, count * width(type));
  });
}

// NCCL turns these two into sends and receives, as torch did itself before they were added.
ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type,
                          ncclComm_t handle, cudaStream_t stream) {
  return enqueue(handle, stream, [&, bytes = count * width(type)](ncclComm& comm, Plan& plan) {
    for (int peer = 0; bytes && peer < comm.size; ++peer) {
      transfer(comm, plan, kSending, peer, (const char*)input + peer * bytes, bytes);
      transfer(comm, plan, kReceiving, peer, (char*)output + peer * bytes, bytes);
    }
  });
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type,
                        int root, ncclComm_t handle, cudaStream_t stream) {
  return enqueue(handle, stream, [&, bytes = count * width(type)](ncclComm& comm, Plan& plan) {
    if (bytes) transfer(comm, plan, kSending, root, input, bytes);
    for (int peer = 0; bytes && comm.rank == root && peer < comm.size; ++peer)
      transfer(comm, plan, kReceiving, peer, (char*)output + peer * bytes, bytes);
  });
}

}  // extern "C"
