import java.util.Map;
import org.apache.kafka.streams.state.RocksDBConfigSetter;
import org.rocksdb.BlockBasedTableConfig;
import org.rocksdb.Cache;
import org.rocksdb.LRUCache;
import org.rocksdb.Options;

/** Where the store departs from the defaults of Kafka Streams, which include Bloom filters. */
public final class RocksTuning implements RocksDBConfigSetter {
    /** Room for about 3 million rows, where the default of 50 MiB has room for a tenth of that. */
    private final Cache blocks = new LRUCache(512 << 20);

    @Override
    public void setConfig(String store, Options options, Map<String, Object> settings) {
        var table = (BlockBasedTableConfig) options.tableFormatConfig();
        options.setTableFormatConfig(table.setBlockCache(blocks));
        // RocksDB's own default. The 16 MiB of Streams makes for more flushes and compactions.
        options.setWriteBufferSize(64 << 20);
        // A KTable reads each key before it writes it. This filter spares new keys a search of the memtables.
        options.setMemtablePrefixBloomSizeRatio(0.05).setMemtableWholeKeyFiltering(true);
        // Those reads all miss, so the last level needs its filters too, which Streams leaves out.
        options.setOptimizeFiltersForHits(false);
    }

    @Override
    public void close(String store, Options options) {
        blocks.close();
    }
}
