// Has the symbols of the kernel library, and passes each call on to server.cc in another process.
// So JAX and the tests run natively, and only the kernels are emulated or sanitized.
//
// tools/test_build.sh defines JQ_SERVER, the command that starts the server, and writes symbols.h.

#include <spawn.h>
#include <unistd.h>

#include <cstdio>
#include <mutex>

#include "channel.h"

namespace {

std::mutex one_at_a_time;

// An error would not do, since some tests expect errors.
void server_died() {
  std::fputs("The process that holds the kernels has died.\n", stderr);
  std::abort();
}

int start_server() {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) server_died();
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  const char* command[] = {"sh", "-c", "exec " JQ_SERVER, nullptr};
  if (posix_spawnp(nullptr, "sh", &actions, nullptr, const_cast<char**>(command), environ))
    server_died();
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  return ends[0];
}

Channel channel(Channel::Direction direction) {
  static const int socket = start_server();
  return {socket, direction, server_died};
}

Channel request(Request kind, std::string name) {
  Channel out = channel(Channel::kSend);
  out.value(kind);
  out.text(name);
  return out;
}

const char* call_for_string(const char* name, std::string& answer) {
  const std::lock_guard lock(one_at_a_time);
  request(Request::kString, name);
  channel(Channel::kReceive).text(answer);
  return answer.c_str();
}

XLA_FFI_Error* call_handler(const char* name, XLA_FFI_CallFrame* frame) {
  if (frame->extension_start) {  // XLA asks for a handler's metadata when it is registered.
    auto& metadata =
        *reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                            XLA_FFI_API_MINOR};
    metadata.traits = 0;
    metadata.state_type_id = XLA_FFI_UNKNOWN_TYPE_ID;
    return nullptr;
  }
  // The server keeps no state, so it instantiates each call anew.
  if (frame->stage == XLA_FFI_ExecutionStage_INSTANTIATE) return nullptr;
  const std::lock_guard lock(one_at_a_time);
  request(Request::kHandler, name).frame(frame);

  XLA_FFI_Error_Code code;
  std::string message;
  Channel in = channel(Channel::kReceive);
  in.value(code);
  in.text(message);
  in.results(frame->rets);
  if (code == XLA_FFI_Error_Code_OK) return nullptr;
  XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr,
                                     message.c_str(), code};
  return frame->api->XLA_FFI_Error_Create(&error);
}

}  // namespace

#define JQ_HANDLER(name) \
  extern "C" XLA_FFI_Error* name(XLA_FFI_CallFrame* frame) { return call_handler(#name, frame); }
#define JQ_STRING(name)                    \
  extern "C" const char* name() {          \
    static std::string answer;             \
    return call_for_string(#name, answer); \
  }
#include "symbols.h"
