// The connection between stand_in.cc, which JAX loads, and server.cc, which holds the kernels.
//
// A request is the name of a function of the library. For a handler, XLA's call frame follows, and
// the answer is an error code, a message and the results. Any other function answers with a string.
// Both ends are 64-bit and little-endian, so structures travel as they are.
#pragma once

#include <sys/socket.h>

#include <cerrno>
#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

#include "xla/ffi/api/ffi.h"

enum class Request : int32_t { kHandler, kString };

inline XLA_FFI_Buffer& buffer_at(void* pointer) { return *static_cast<XLA_FFI_Buffer*>(pointer); }

inline size_t byte_width(XLA_FFI_DataType dtype) {
  return xla::ffi::ByteWidth(xla::ffi::DataType(dtype));
}

// XLA packs its narrow types, though it reports a byte for each element.
inline size_t bytes_of(const XLA_FFI_Buffer& buffer) {
  using xla::ffi::DataType;
  const auto dtype = DataType(buffer.dtype);
  size_t bits = 8 * byte_width(buffer.dtype);
  if (dtype == DataType::S2 || dtype == DataType::U2) bits = 2;
  if (dtype == DataType::S4 || dtype == DataType::U4 || dtype == DataType::F4E2M1FN) bits = 4;
  for (int64_t i = 0; i < buffer.rank; ++i) bits *= buffer.dims[i];
  return (bits + 7) / 8;
}

// One direction of a socket. The same calls write a message at one end and read it at the other.
class Channel {
 public:
  enum Direction { kSend, kReceive };

  Channel(int socket, Direction direction, void (*when_closed)())
      : socket_(socket), receives_(direction == kReceive), when_closed_(when_closed) {}

  void bytes(void* data, size_t size) {
    for (char* next = static_cast<char*>(data); size > 0;) {
      const ssize_t done =
          receives_ ? recv(socket_, next, size, 0) : send(socket_, next, size, MSG_NOSIGNAL);
      if (done < 0 && errno == EINTR) continue;
      if (done <= 0) when_closed_();
      next += done;
      size -= done;
    }
  }

  template <class T>
  void value(T& value) {
    bytes(&value, sizeof value);
  }

  void text(std::string& text) {
    size_t size = text.size();
    value(size);
    text.resize(size);
    bytes(text.data(), size);
  }

  // All that a frame points to, but for the results' data. A received frame lives as long as this.
  void frame(XLA_FFI_CallFrame*& frame) {
    follow(frame, sizeof *frame);
    auto& args = frame->args;
    auto& rets = frame->rets;
    auto& attrs = frame->attrs;
    array(args.types, args.size);
    array(args.args, args.size);
    for (int64_t i = 0; i < args.size; ++i) buffer(args.args[i], /*with_data=*/true);
    array(rets.types, rets.size);
    array(rets.rets, rets.size);
    for (int64_t i = 0; i < rets.size; ++i) buffer(rets.rets[i], /*with_data=*/false);
    array(attrs.types, attrs.size);
    array(attrs.names, attrs.size);
    array(attrs.attrs, attrs.size);
    for (int64_t i = 0; i < attrs.size; ++i) {
      attribute(XLA_FFI_AttrType_STRING, attrs.names[i]);
      attribute(attrs.types[i], attrs.attrs[i]);
    }
  }

  void results(const XLA_FFI_Rets& rets) {
    for (int64_t i = 0; i < rets.size; ++i)
      bytes(buffer_at(rets.rets[i]).data, bytes_of(buffer_at(rets.rets[i])));
  }

 private:
  void* allocate(size_t size) { return received_.emplace_back(new char[size]).get(); }

  // A pointer that was received is the sender's, so it is replaced by one to a copy.
  template <class T>
  void* follow(T*& pointer, size_t size) {
    if (receives_) pointer = static_cast<T*>(allocate(size));
    void* data = const_cast<std::remove_const_t<T>*>(pointer);
    bytes(data, size);
    return data;
  }

  template <class Structure, class T>
  Structure& structure(T*& pointer) {
    return *static_cast<Structure*>(follow(pointer, sizeof(Structure)));
  }

  template <class T>
  void array(T*& items, size_t count) {
    follow(items, count * sizeof(T));
  }

  void buffer(void*& pointer, bool with_data) {
    auto& buffer = structure<XLA_FFI_Buffer>(pointer);
    array(buffer.dims, buffer.rank);
    if (with_data) {
      follow(buffer.data, bytes_of(buffer));
    } else if (receives_) {
      buffer.data = allocate(bytes_of(buffer));
    }
  }

  template <class T>
  void attribute(XLA_FFI_AttrType type, T*& pointer) {
    if (type == XLA_FFI_AttrType_STRING) {
      auto& string = structure<XLA_FFI_ByteSpan>(pointer);
      array(string.ptr, string.len);
    } else if (type == XLA_FFI_AttrType_SCALAR) {
      auto& scalar = structure<XLA_FFI_Scalar>(pointer);
      follow(scalar.value, byte_width(scalar.dtype));
    } else if (type == XLA_FFI_AttrType_ARRAY) {
      auto& array = structure<XLA_FFI_Array>(pointer);
      follow(array.data, array.size * byte_width(array.dtype));
    } else {
      std::abort();  // No handler takes a nested dictionary.
    }
  }

  int socket_;
  bool receives_;
  void (*when_closed_)();
  std::vector<std::unique_ptr<char[]>> received_;
};
