@0xe38b6f41a97d5c02;
# Messages between the processes of one server, one to a packet on Unix sockets. They never cross
# the network, and both ends are the same program.

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("teletensor::wire");

using import "teletensor.capnp".Device;

struct ToWorker {
  union {
    start :group {
      # Gives a spare worker its session.
      secret @0 :Data;
      memoryLimitBytes @1 :UInt64;
      # For each device; 0 for no limit.
      peerAddress @4 :Text;
      peerName @5 :Text;
    }
    connection @2 :Data;
    # Comes with a socket. Holds what the supervisor has already read from it.
    end @3 :Text;
    # The reason to give the client.
    peerConnection @6 :Data;
    # As `connection`, from another worker.
    dialled :group {
      # Comes with a socket, or a refusal, or neither if the worker should ask again.
      number @7 :UInt64;
      refusal @8 :Text;
    }
  }
}

struct FromWorker {
  union {
    ready :group {
      pin @0 :Data;
      devices @1 :List(Device);
      whyNoLibtorch @9 :Text;
    }
    failed @2 :Text;
    # Why it will never be ready.
    usage :group {
      # Sent every second during a session.
      ops @3 :UInt64;
      memoryBytes @4 :UInt64;
    }
    ending @5 :Text;
    # Why the session is over, for the log.
    dial :group {
      # Asks for a connection to another worker.
      number @6 :UInt64;
      address @7 :Text;
      serverName @8 :Text;
    }
  }
}

struct OperatorRequest {
  union {
    status @0 :Void;
    endRevokedSessions @1 :Void;
  }
}

struct OperatorReply {
  # The server's status after the request.
  json @0 :Text;
}
