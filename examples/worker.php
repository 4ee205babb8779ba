<?php
// A whole worker: one record a line in, one reply a line out.
while (($line = fgets(STDIN)) !== false) {
    $record = json_decode($line);
    $total = json_decode($record->value)->total;
    if (is_numeric($total)) {
        fprintf(STDERR, "billed %s %.2f\n", $record->key, $total);
        echo json_encode(['ack' => $record->id]), "\n";
    } else {
        echo json_encode(['hold' => $record->id, 'error' => 'the total is not a number']), "\n";
    }
}
