import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.Map;
import org.apache.kafka.common.utils.internals.AppInfoParser;

/** Answers each JSON line of its input with one JSON line. */
public final class Driver {
    private StreamsTable table;

    public static void main(String[] arguments) throws IOException {
        var driver = new Driver();
        var json = new ObjectMapper();
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line; (line = input.readLine()) != null; ) {
            Map<String, ?> answer;
            try {
                answer = driver.answer(new Request(json.readTree(line)));
            } catch (Exception failure) {
                answer = Map.of("error", failure.toString());
            }
            System.out.println(json.writeValueAsString(answer));
        }
        driver.stopStreams();
    }

    private Map<String, ?> answer(Request request) throws Exception {
        return switch (request.text("do")) {
            case "share" -> ShareGroup.read(request);
            case "plain" -> PlainGroup.read(request);
            case "held" -> switch (request.text("with")) {
                case "share" -> HeldKey.inShareGroup(request);
                case "plain" -> HeldKey.inPlainGroup(request);
                default -> throw new IllegalArgumentException("\"with\" must be share or plain");
            };
            case "commit" -> Commits.measure(request);
            case "streams" -> {
                stopStreams();
                table = new StreamsTable(request);
                yield table.loadAndServe();
            }
            case "stop-streams" -> {
                stopStreams();
                yield Map.of();
            }
            case "version" -> Map.of("version", AppInfoParser.getVersion());
            default -> throw new IllegalArgumentException("cannot do " + request.text("do"));
        };
    }

    private void stopStreams() {
        if (table != null) {
            table.stop();
            table = null;
        }
    }
}
