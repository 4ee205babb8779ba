import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import org.apache.kafka.streams.state.ReadOnlyKeyValueStore;

/** Interactive queries over HTTP. Kafka Streams leaves this layer to the app. */
final class RowServer {
    private static final String HOST = "127.0.0.1";
    private static final String ROWS = "/v1/tables/t/rows/";
    private static final byte[] OPENING = "{\"row\":".getBytes(StandardCharsets.UTF_8);

    static {
        // The head and the body are written apart, so Nagle's algorithm would delay every answer.
        System.setProperty("sun.net.httpserver.nodelay", "true");
    }

    private final ReadOnlyKeyValueStore<byte[], byte[]> store;
    private final HttpServer server;

    RowServer(ReadOnlyKeyValueStore<byte[], byte[]> store) throws IOException {
        this.store = store;
        server = HttpServer.create(new InetSocketAddress(HOST, 0), 0);
        server.createContext(ROWS, this::answer);
        // There is no executor: the store takes one lookup at a time, so a pool would only add a change of thread.
        server.start();
    }

    private void answer(HttpExchange exchange) throws IOException {
        try (exchange) {
            var key = exchange.getRequestURI().getPath().substring(ROWS.length());
            var row = store.get(key.getBytes(StandardCharsets.UTF_8));
            if (row == null) {
                exchange.sendResponseHeaders(404, -1);
                return;
            }
            var body = ByteBuffer.allocate(OPENING.length + row.length + 1).put(OPENING).put(row).put((byte) '}');
            exchange.getResponseHeaders().set("Content-Type", "application/json");
            exchange.sendResponseHeaders(200, body.capacity());
            exchange.getResponseBody().write(body.array());
        }
    }

    String address() {
        return HOST + ":" + server.getAddress().getPort();
    }

    void stop() {
        server.stop(0);
    }
}
