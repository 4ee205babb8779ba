import java.io.IOException;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.utils.Bytes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StoreQueryParameters;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.StreamsConfig;
import org.apache.kafka.streams.errors.StreamsUncaughtExceptionHandler.StreamThreadExceptionResponse;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.processor.api.ContextualProcessor;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.QueryableStoreTypes;

/** A Kafka Streams app that keeps a topic as a KTable in RocksDB. */
final class StreamsTable {
    private static final String STORE = "rows";

    private final Request request;
    private final int records;
    private final KafkaStreams streams;
    private final CompletableFuture<Long> startedRunning = new CompletableFuture<>();
    private final CompletableFuture<Void> allStored = new CompletableFuture<>();
    private RowServer server;

    StreamsTable(Request request) {
        this.request = request;
        records = request.number("records");
        // The record cache saves writes only where keys repeat, and here none does.
        var store = Materialized.<byte[], byte[], KeyValueStore<Bytes, byte[]>>as(STORE).withCachingDisabled();
        var builder = new StreamsBuilder();
        builder.table(request.text("topic"), Consumed.with(Serdes.ByteArray(), Serdes.ByteArray()), store)
                .toStream()
                .process(CommitAfterLast::new);
        var settings = settings(request);
        streams = new KafkaStreams(builder.build(settings), settings);
        streams.setStateListener((state, before) -> {
            if (state == KafkaStreams.State.RUNNING) {
                startedRunning.complete(System.nanoTime());
            }
        });
        streams.setUncaughtExceptionHandler(failure -> {
            allStored.completeExceptionally(failure);
            return StreamThreadExceptionResponse.SHUTDOWN_CLIENT;
        });
    }

    private static Properties settings(Request request) {
        var settings = new Properties();
        settings.put(StreamsConfig.BOOTSTRAP_SERVERS_CONFIG, request.text("broker"));
        settings.put(StreamsConfig.APPLICATION_ID_CONFIG, request.text("group"));
        settings.put(StreamsConfig.STATE_DIR_CONFIG, request.text("folder"));
        // The source topic then serves as the changelog, so there is none to write.
        settings.put(StreamsConfig.TOPOLOGY_OPTIMIZATION_CONFIG, StreamsConfig.OPTIMIZE);
        settings.put(StreamsConfig.ROCKSDB_CONFIG_SETTER_CLASS_CONFIG, RocksTuning.class);
        Clients.FAST_FETCHES.forEach((name, value) -> settings.put(StreamsConfig.consumerPrefix(name), value));
        return settings;
    }

    Map<String, ?> loadAndServe() throws ExecutionException, InterruptedException, IOException, TimeoutException {
        try (var admin = Clients.admin(request)) {
            // This also connects the client, before the clock starts.
            if (committedOffset(admin) > 0) {
                throw new IllegalArgumentException("the group has been used before");
            }
            streams.start();
            // No healthy run is slower than 10,000 records a second.
            allStored.get(Clients.PATIENCE.toMillis() + records / 10, TimeUnit.MILLISECONDS);
            long deadline = System.nanoTime() + Clients.PATIENCE.toNanos();
            while (committedOffset(admin) < records) {
                if (System.nanoTime() > deadline) {
                    throw new TimeoutException("the last record was not committed");
                }
                Thread.sleep(1);
            }
            double seconds = (System.nanoTime() - startedRunning.get()) / 1e9;
            var byKey = QueryableStoreTypes.<byte[], byte[]>keyValueStore();
            server = new RowServer(streams.store(StoreQueryParameters.fromNameAndType(STORE, byKey)));
            return Map.of("seconds", seconds, "address", server.address());
        }
    }

    private long committedOffset(Admin admin) throws ExecutionException, InterruptedException {
        var offsets = admin.listConsumerGroupOffsets(request.text("group")).partitionsToOffsetAndMetadata().get();
        var committed = offsets.get(new TopicPartition(request.text("topic"), 0));
        return committed == null ? 0 : committed.offset();
    }

    void stop() {
        if (server != null) {
            server.stop();
        }
        streams.close();
    }

    /** Asks for a commit, so that the clock does not include a wait for the next one, up to 30 seconds away. */
    private final class CommitAfterLast extends ContextualProcessor<byte[], byte[], Void, Void> {
        private int stored;

        @Override
        public void process(Record<byte[], byte[]> record) {
            if (++stored == records) {
                context().commit();
                allStored.complete(null);
            }
        }
    }
}
